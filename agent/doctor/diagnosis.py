"""Diagnoses a node once. That needs no running agent, and changes nothing on the host."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import anyio

from agent.core.metrics import Registry
from agent.doctor import cluster, neighbours
from agent.doctor.checks import Checked, run_checks
from agent.doctor.details import detailed
from agent.doctor.facts import Facts, Skipped
from agent.doctor.files_only import scan_files, skipped_without_nvml
from agent.doctor.holders import find_holders
from agent.doctor.imex import check_imex
from agent.doctor.network import NetworkCheck
from agent.doctor.ports import PORTS_FILE
from agent.driver.scanner import Scanner
from agent.driver.users import DriverUsers
from agent.gpus.vfio_checks import refusal
from agent.host.blocking import off_loop
from agent.host.kubelet import registration_socket
from agent.host.looks import UnreadableError
from agent.host.store import Store
from agent.host.tree import Host
from agent.injection.injector import decide
from agent.kube.api import Api
from agent.kube.errors import ApiError
from agent.model import problems
from agent.model.controls import VGPU_HOST_LABEL, ControlAnnotations, read_control_labels
from agent.model.findings import Finding, Severity, first_of
from agent.model.inventory import DriverState, Snapshot
from agent.model.runtime import NRI_SOCKET, Runtime
from agent.model.text import printable
from agent.node.follow import stored_requests
from agent.nvml.process import NO_ANSWER
from agent.runtime.probe import identify_runtime
from agent.settings.core import DriverSettings, Settings
from agent.state.assignments import wanted_assignments
from agent.state.offers import objections
from agent.state.vfio import is_chosen, set_apart, vfio_terms

DEADLINE_SECONDS = 30
# These are shares of the deadline. NVML's start may take three times as long as one call.
_CALL_SHARE, _NODE_SHARE, _SCAN_SHARE, _CHECKS_SHARE = 1 / 6, 0.25, 0.6, 0.85
_NETWORK_SHARE = 0.9
_HOLDERS_SECONDS = 0.5
_STDERR_BYTES = 2**16
_IF_HUNG = "Look for Xid lines in `dmesg`, and reset the GPU or reboot."


@dataclass(slots=True)
class Diagnosis:
    """What `doctor` has found out about the node."""

    snapshot: Snapshot = field(default_factory=Snapshot)
    runtime: Runtime = field(default_factory=Runtime)
    from_nvml: bool = True
    unload: str | None = None
    """The evidence that somebody wants the driver unloaded."""
    findings: list[Finding] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    holders: DriverUsers | None = None


async def scan(host: Host, settings: DriverSettings) -> Snapshot:
    """Find the driver and read the GPUs once, for a command."""
    scanner = Scanner(host)
    # A stuck worker outlives the command. If it held the command's stderr, `kubectl exec` would not end.
    source, sink = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    scanner.workers.stderr = sink
    try:
        return await scanner.scan(settings.model_copy(update={"prepare_node": False}))
    finally:
        await scanner.close(1)
        os.close(sink)
        with open(source, "rb", 0) as pipe:  # noqa: ASYNC230 (it does not block)
            written = pipe.read(_STDERR_BYTES) or b""
        for line in written.decode(errors="replace").splitlines():
            print(printable(line), file=sys.stderr)


async def diagnose(
    settings: Settings,
    *,
    seconds: float = DEADLINE_SECONDS,
    nvml: bool = True,
    unload: bool = False,
    ignored_ports: Sequence[str] = (),
) -> Diagnosis:
    """Diagnose the node within `seconds`, whatever hangs. `unload` asks why the driver cannot be unloaded."""
    began, diagnosis = anyio.current_time(), Diagnosis()
    host, api = Host(settings.host), Api(settings.kubeconfig, Registry())
    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_read_driver, diagnosis, host, settings.driver, nvml, seconds)
            tasks.start_soon(_read_node, diagnosis, api, settings, seconds * _NODE_SHARE)
            with anyio.move_on_after(seconds * _SCAN_SHARE), suppress(UnreadableError):  # it stays unknown
                diagnosis.runtime = await identify_runtime(host)
        if unload:
            diagnosis.unload = "--unload was given"
        with suppress(UnreadableError):  # the checks below report that
            _set_apart(diagnosis, settings, await off_loop(stored_requests, host))
        facts = Facts(host, settings, diagnosis.snapshot, diagnosis.runtime, diagnosis.from_nvml)
        try:
            with anyio.fail_after(began + seconds * _CHECKS_SHARE - anyio.current_time()):
                results = await _check(diagnosis, facts, api)
        except (UnreadableError, TimeoutError) as error:
            why = f"{error}." if isinstance(error, UnreadableError) else "Reading them took too long."
            unknown = problems.COULD_NOT_TELL.found(evidence=[why])
            results = [*diagnosis.snapshot.findings, unknown, Skipped("host files", why)]
        results += await _check_network(facts, ignored_ports, began + seconds * _NETWORK_SHARE)
    finally:
        await api.close()
    checked = Checked.of(results)
    diagnosis.findings += checked.findings
    diagnosis.skipped += checked.skipped
    return diagnosis


def _set_apart(diagnosis: Diagnosis, settings: Settings, requests: ControlAnnotations) -> None:
    """See the GPUs that are for virtual machines as the agent does."""
    diagnosis.snapshot = set_apart(diagnosis.snapshot, vfio_terms(settings, requests))
    if read_control_labels(requests.labels, ignore_false=True).release == VGPU_HOST_LABEL:
        findings = (problems.VGPU_HOST.found(evidence=[VGPU_HOST_LABEL]),)
        diagnosis.snapshot = Snapshot(
            DriverState.NOT_NEEDED, cards=diagnosis.snapshot.cards, findings=findings
        )


async def _read_driver(
    diagnosis: Diagnosis, host: Host, settings: DriverSettings, nvml: bool, seconds: float
) -> None:
    """Set the diagnosis's snapshot, from NVML if that can work here, and otherwise from files."""
    try:
        with anyio.move_on_after(seconds * _SCAN_SHARE):
            if nvml:
                timeout = min(settings.timeout, seconds * _CALL_SHARE)
                diagnosis.snapshot = await scan(host, settings.model_copy(update={"timeout": timeout}))
                diagnosis.snapshot = _as_slow_or_hung(diagnosis.snapshot, _patience_fix(settings, seconds))
            # On a copy of a host, NVML talks to this machine's kernel, which has no module or another one.
            failed = first_of(
                diagnosis.snapshot.findings, problems.MODULE_NOT_LOADED, problems.VERSION_MISMATCH
            )
            if not nvml or (failed and not host.is_live):
                from_files = await off_loop(scan_files, host, settings)
                if from_files.driver or not nvml:
                    diagnosis.snapshot, diagnosis.from_nvml = from_files, False
                    diagnosis.skipped += skipped_without_nvml(host, was_tried=nvml)
            return
        failure = problems.NVML_FAILED.found(
            f"The driver is slow or hung: it gave no full answer within {seconds * _SCAN_SHARE:.3g} s.",
            fix=_longer_timeout(max(2 * seconds, settings.timeout / _CALL_SHARE)),
        )
    except UnreadableError as error:
        failure = problems.COULD_NOT_TELL.found(evidence=[str(error)])
    diagnosis.snapshot = Snapshot(DriverState.WAITING, findings=(failure,))


def _longer_timeout(seconds: float) -> str:
    return (
        f"Run `gpu-agent doctor --timeout={seconds:.0f}`, since GPUs without persistence mode wake slowly. "
        f"If that gets no answer either: {_IF_HUNG}"
    )


def _patience_fix(settings: DriverSettings, seconds: float) -> str:
    """Return the fix for a call that got no answer. It depends on whether the agent would wait longer."""
    if seconds * _CALL_SHARE < settings.timeout:
        return _longer_timeout(max(seconds + 1, settings.timeout / _CALL_SHARE))
    return (
        f"The agent waits no longer than this. {_IF_HUNG} If `nvidia-smi` is only slow, raise driver.timeout."
    )


def _as_slow_or_hung(snapshot: Snapshot, fix: str) -> Snapshot:
    """Reword what a missed deadline has caused, since that does not show that anything is broken."""

    def reworded(text: str) -> str:
        text = text.replace(f"does not work: {NO_ANSWER}", "is slow or hung: it gave no answer within")
        return text.replace(NO_ANSWER, "NVML is slow or hung, and gave no answer within")

    findings = tuple(
        replace(one, message=reworded(one.message), evidence=tuple(map(reworded, one.evidence)), fix=fix)
        if NO_ANSWER in one.message
        else one
        for one in snapshot.findings
    )
    rejected = tuple(replace(one, reason=reworded(one.reason)) for one in snapshot.rejected)
    return replace(snapshot, findings=findings, rejected=rejected)


async def _read_node(diagnosis: Diagnosis, api: Api, settings: Settings, seconds: float) -> None:
    """Find out whether a label of the Node asks the agent to release the driver."""
    if not (settings.node_name and api.configured):
        return
    try:
        with anyio.move_on_after(seconds):
            diagnosis.unload = await cluster.release_label(api, settings)
            return
        why = "The API server gave no answer in time."
    except ApiError as error:
        why = cluster.describe_error(error)
    diagnosis.skipped.append(Skipped("the Node's labels", why))


async def _check(diagnosis: Diagnosis, facts: Facts, api: Api) -> list[Finding | Skipped]:
    checked = await run_checks(facts, api, diagnosis.unload)
    checked += await check_imex(facts)
    core, rest, diagnosis.holders = await off_loop(_as_the_agent_would, facts)
    errors = [finding for finding in core if finding.severity is Severity.ERROR]
    unreadable = [
        problems.HOST_UNREADABLE.found(f"Cannot read {path}: {why}.")
        for path, why in (facts.host.passed_over or {}).items()
    ]
    return [*errors, *checked, *core, *rest, *unreadable]


async def _check_network(facts: Facts, ignored: Sequence[str], deadline: float) -> list[Finding | Skipped]:
    """Check the ports apart from the rest, since reading them waits for each adapter's firmware."""

    def check() -> list[Finding]:
        network = NetworkCheck(facts.host, Store(facts.host, PORTS_FILE).load(), once=True)
        return network.run(facts.snapshot, ignored, with_roce=facts.settings.injection.mofed)

    if facts.snapshot.state is DriverState.NO_GPU:
        return []
    why = "Reading them took too long."
    try:
        with anyio.move_on_after(deadline - anyio.current_time()):
            return [*await off_loop(check)]
    except UnreadableError as error:
        why = f"{error}."
    return [Skipped("InfiniBand ports", why)]


def _as_the_agent_would(facts: Facts) -> tuple[list[Finding], list[Finding | Skipped], DriverUsers | None]:
    """Return what a running agent would report on the driver and on the rest, and the driver's users."""
    host, settings, snapshot = facts.host, facts.settings, facts.snapshot
    core = [detailed(facts, finding) for finding in snapshot.findings]
    if snapshot.state is DriverState.NO_GPU:
        if facts.sees_the_bus:
            return core, [], None
        return core, [Skipped("GPUs and their driver", "The PCI bus cannot be seen, nor can a driver.")], None
    rest: list[Finding | Skipped] = []
    requests = stored_requests(Host(host.root))
    for gpu, card in (snapshot.at(card.bus_id) for card in snapshot.cards):
        if gpu and card and is_chosen(vfio_terms(settings, requests), gpu):
            rest += filter(None, [refusal(host, gpu, card)])
    if snapshot.driver:
        has_nri = neighbours.is_served_on_host(facts, NRI_SOCKET)
        rest += decide(host, snapshot, snapshot.driver, facts.runtime, settings.injection, has_nri=has_nri)[2]
        annotations = requests.annotations
        rest += objections(snapshot.gpus, settings, annotations, snapshot.detached)
        rest += wanted_assignments(snapshot.gpus, settings, annotations).flaws
    rest += neighbours.second_plugin(facts)
    socket = registration_socket(host, settings.kubelet)
    if not host.resolve(socket):
        rest.append(Skipped("kubelet", f"There is no {socket}."))
    return core, rest, find_holders(facts, _HOLDERS_SECONDS)
