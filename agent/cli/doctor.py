import argparse
from typing import Any

import anyio

from agent.cli.terminal import Terminal, driver_facts, print_json, text
from agent.host.tree import Host
from agent.model import problems
from agent.model.findings import Severity, worst_first
from agent.plugins.health.stored import stored_findings
from agent.plugins.validator.verdicts import stored_results
from agent.registry import plugin_options
from agent.report import check_report, finding_report, node_report
from agent.services.config.reload import Configuration
from agent.services.diagnosis.look import diagnose
from agent.settings.flags import add_flags
from agent.settings.load import Loader


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits 0 if all is well, 1 on a fault, 2 on bad usage."
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    add_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    loaded = Configuration(Loader(arguments.flags, plugin_options(), load_all=True)).loaded
    diagnosis = anyio.run(diagnose, loaded.settings)
    health = loaded.settings.of_plugin("health")
    faults = stored_findings(Host(loaded.settings.host), health, diagnosis.snapshot.gpus)
    validator = loaded.settings.of_plugin("validator")
    checks, failures = stored_results(Host(loaded.settings.host), validator, diagnosis.snapshot.gpus)
    findings = worst_first(
        [*diagnosis.findings, *faults, *failures, *map(problems.SETTING_IGNORED.found, loaded.warnings)]
    )
    ok = all(finding.severity is not Severity.ERROR for finding in findings)
    report = {
        "ok": ok,
        **node_report(diagnosis.snapshot, diagnosis.runtime),
        "checks": list(map(check_report, checks)),
        "findings": list(map(finding_report, findings)),
    }
    if arguments.json:
        print_json(report)
    else:
        show_diagnosis(Terminal(), report)
    return 0 if ok else 1


def show_diagnosis(terminal: Terminal, report: dict[str, Any]) -> None:
    terminal.facts(driver_facts(report))
    terminal.table(
        ("GPU", "NAME", "MEMORY", "PCI", "NUMA", "MIG"),
        [
            (
                gpu["index"],
                gpu["name"],
                gpu["memory_mib"] and f"{gpu['memory_mib']} MiB",
                gpu["bus_id"],
                gpu["numa_node"],
                len(gpu["mig_devices"]) if gpu["mig_enabled"] else "off",
            )
            for gpu in report["gpus"]
        ],
    )
    if report["driver"]:  # without one, the finding lists them
        # A library has several names, and its versioned one stands for them all.
        rows = {
            (lost["path"].partition(".so")[0], lost["reason"]): lost["path"] for lost in report["rejected"]
        }
        terminal.table(("PASSED OVER", "BECAUSE IT"), [(path, reason) for (_, reason), path in rows.items()])
    terminal.checks(report["checks"], report["gpus"])
    terminal.findings(report["findings"])
    if report["ok"]:
        terminal.line()
        terminal.line(text("No fault found.", "green"))
