"""After a failure, this module words a short report and saves the evidence in a directory."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

from tests.chaos.clients import CLAIMS, CLIQUES, DOMAINS, LEASES, NODE, PODS, SLICES, UnreachableError
from tests.chaos.invariants.layouts import layout_of
from tests.chaos.scenario import STATE_DIRECTORY
from tests.e2e.harness.evidence import tail
from tests.e2e.harness.release import NAMESPACE


def report(world, violations, replay, directory):
    log = "".join(path.read_text(errors="replace") for path in world.agent_logs())
    _keep(world, log, directory)
    long = ("tenants", "killed", "newer_files", "offered_before", "steady")
    intent = {key: value for key, value in vars(world.intent).items() if key not in long}
    lines = [*violations, f"asked for: {intent}"]
    for gpu in world.machine.gpus:
        holders = [world.intent.tenants[container.pod] for container in world.machine.holders(gpu.index)]
        held = ", ".join(f"{each.name} ({each.resource}, {each.habit})" for each in holders) or "nobody"
        lines.append(f"GPU {gpu.index} {gpu.uuid}: MIG {layout_of(gpu)}, held by {held}")
    lines += [line[:240] for line in tail(log, 8).splitlines()]
    lines += [f"evidence: {directory}", f"replay: make chaos ARGS='{replay}'"]
    return "\n".join(f"      {line}" for line in lines)


def _keep(world, log, directory):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "agent.log").write_text(log)
    (directory / "kubelet.log").write_text(tail((world.state / "log/kubelet").read_text(), 2000))
    shutil.copy("/var/lib/gpu-sim/state.json", directory / "hardware.json")
    with (directory / "processes.txt").open("wb") as processes:
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):  # The process has ended.
                processes.write(stat.read_bytes())
    skipped = shutil.ignore_patterns("filler", "mounts", "egl", "*.tmp")
    shutil.copytree(STATE_DIRECTORY, directory / "state", ignore=skipped, dirs_exist_ok=True)
    paths = {"node": NODE, "pods": PODS, "events": "/api/v1/namespaces/default/events"}
    paths |= {"claims": CLAIMS, "slices": SLICES, "leases": LEASES, "cliques": CLIQUES, "domains": DOMAINS}
    if agent := world.machine.agent:
        paths["status"] = f"/api/v1/namespaces/{NAMESPACE}/pods/{agent.pod}/proxy/status"
    for name, path in paths.items():
        with suppress(UnreachableError):
            (directory / f"{name}.json").write_text(json.dumps(world.api.call("GET", path), indent=1))
