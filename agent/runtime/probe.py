"""Finds the container runtime, asks it what it accepts, and asks again when it restarts."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import anyio

from agent.core.reconcile import Backoff
from agent.host.blocking import poll_off_loop
from agent.host.tree import Host
from agent.host.watch import ChangeDetector
from agent.kubelet.cri import RuntimeInfo, describe_runtime, list_sandboxes
from agent.kubelet.sockets import CallError
from agent.model.paths import HostPath
from agent.model.runtime import Runtime, is_nvidia
from agent.runtime.config import with_files
from agent.runtime.distributions import DISTRIBUTIONS, SPECS_SINCE, release
from agent.runtime.files import cdi_dirs, dig
from agent.runtime.toolkit import with_toolkit
from agent.state.shared import State

SOCKETS = tuple(dict.fromkeys(socket for each in DISTRIBUTIONS for socket in each.sockets))
_POLL_SECONDS = 1


class _Answer(NamedTuple):
    runtime: Runtime
    runs_pods: bool
    """Only asked where there are several. An idle one, such as Docker's, knows nothing of the holders."""


async def follow_runtime(state: State, host: Host) -> None:
    retry, detector = Backoff(0.5, 60), ChangeDetector()
    last: dict[HostPath, _Answer] = {}
    while True:
        traced = host.traced()
        answers, all_answered = await _ask_all(traced)
        # While a runtime restarts, its last answer stays in force, also beside that of another.
        last |= answers
        if answers or not last:
            state.runtime.set(_agreed(traced, [*answers.values(), *last.values()]))
        # A runtime that is starting has its socket before it answers.
        with anyio.move_on_after(None if answers and all_answered else retry.next()):
            await poll_off_loop(partial(detector.changed, traced), _POLL_SECONDS)
            retry.reset()
            await anyio.sleep(0.1)  # a new socket is not served at once


async def identify_runtime(host: Host) -> Runtime:
    """Ask the runtime over CRI, or else read its files. Only a runtime that answered has a version."""
    answers, _ = await _ask_all(host)
    return _agreed(host, answers.values())


async def _ask_all(host: Host) -> tuple[dict[HostPath, _Answer], bool]:
    """Return the answers by socket, and whether every socket gave one."""
    answers, sockets = {}, dict.fromkeys(filter(None, map(host.resolve, SOCKETS)))
    for socket in sockets:
        with suppress(CallError):  # Docker's containerd, for one, does not speak CRI
            runtime = _from_answer(host, socket, await describe_runtime(host.local(socket)))
            sandboxes = await list_sandboxes(host.local(socket)) if len(sockets) > 1 else {}
            answers[socket] = _Answer(runtime, any(sandbox.running for sandbox in sandboxes.values()))
    return answers, len(answers) == len(sockets)


def _agreed(host: Host, answers: Iterable[_Answer]) -> Runtime:
    found = [answer.runtime for answer in sorted(answers, key=lambda answer: not answer.runs_pods)]
    if not found:
        return with_toolkit(host, with_files(host, Runtime()))
    # With several, which one the kubelet uses is not certain, so only what they agree on counts.
    first = with_toolkit(host, found[0])
    if any((other.accepts_cdi, other.cdi_dirs) != (first.accepts_cdi, first.cdi_dirs) for other in found):
        first = replace(first, accepts_cdi=None)
    if any(other.nvidia_is_default != first.nvidia_is_default for other in found):
        first = replace(first, default_handler=None)
    return first


def _from_answer(host: Host, socket: HostPath, answer: RuntimeInfo) -> Runtime:
    runtime = Runtime(answer.name, answer.version or "unknown", socket)
    numbers = release(answer.version)
    if answer.name == "docker":
        return with_files(host, runtime)
    if answer.name not in SPECS_SINCE or numbers is None:
        return runtime
    new_enough = numbers >= SPECS_SINCE[answer.name]
    if answer.name == "cri-o":  # it has no setting that turns CDI off
        by_files = with_files(host, replace(runtime, accepts_cdi=new_enough))
        return _as_crio_runs(by_files, running) if (running := answer.config.get("crio")) else by_files
    if not answer.config:
        return runtime if new_enough else replace(runtime, accepts_cdi=False)

    enabled = answer.config.get("enableCDI")
    containerd = answer.config.get("containerd")
    handler = dig(containerd, "runtimes", dig(containerd, "defaultRuntimeName"))
    return replace(
        runtime,
        accepts_cdi=new_enough and (numbers >= (2, 0) if enabled is None else enabled is True),
        cdi_dirs=cdi_dirs(answer.config.get("cdiSpecDirs")),
        default_handler=str(dig(handler, "options", "BinaryName") or "runc") if handler else None,
    )


def _as_crio_runs(by_files: Runtime, running: Any) -> Runtime:
    """Take what a newer CRI-O tells of itself. Flags and variables beat its files, which it may predate."""
    name = dig(running, "DefaultRuntime")
    program = str(dig(running, "Runtimes", name, "RuntimePath") or name or "")
    # Where the files leave it open, an OCI hook may be NVIDIA's.
    is_certain = program and (by_files.default_handler or is_nvidia(program))
    return replace(
        by_files,
        cdi_dirs=cdi_dirs(dig(running, "CDISpecDirs")),
        default_handler=program if is_certain else None,
    )
