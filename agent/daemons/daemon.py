"""One program of the driver that outlives the agent's pod. The next agent finds it by its name.

It runs in a transient scope where the host has systemd, and in a cgroup of its own elsewhere. Its files lie
in a bounded tmpfs. Each step leaves a trace that `remove` finds, so the agent may die between any two.
"""

import errno
import json
import os
import posixpath
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import anyio

from agent.host import cgroups
from agent.host.blocking import off_loop
from agent.host.processes import start_ticks
from agent.host.selinux import container_file_label
from agent.host.store import FileFormat, Store
from agent.host.tree import Host
from agent.host.writer import HostWriter
from agent.model.daemons import DAEMONS, DaemonReport
from agent.model.driver import Capability, Driver
from agent.model.inventory import Snapshot
from agent.model.paths import BOOT_ID, HostPath, under
from agent.state.shared import State

_LAUNCHER = (sys.executable, "-I", "-S", str(Path(__file__).with_name("launch.py")))
_SYSTEMD_RUN = ("/usr/bin/systemd-run", "/bin/systemd-run")
_KILL_SECONDS = 10
_COMMAND_SECONDS = 10
_MAX_LOG_BYTES = 2**20

_children: dict[str, subprocess.Popen[bytes]] = {}
"""The daemons that this process must reap, by name. One object may start a daemon, and another end it."""


class DaemonError(Exception):
    """A daemon cannot be started, asked or ended."""


@dataclass(frozen=True, slots=True)
class DriverFiles:
    """What a daemon needs of the driver."""

    files: Mapping[str, HostPath] = field(default_factory=dict)
    """The programs and libraries, by the names under which they look for one another."""
    nodes: Mapping[str, tuple[int, int, int]] = field(default_factory=dict)
    """The major, the minor and the mode of each device node."""

    @classmethod
    def of(cls, snapshot: Snapshot, driver: Driver) -> Self:
        needed = (Capability.COMPUTE, Capability.UTILITY)
        files = {lib.soname: lib.path for lib in driver.libraries if lib.capability in needed}
        files |= {posixpath.basename(it.target): it.path for it in driver.files if "/bin/" in it.target}
        nodes = snapshot.nodes.items()
        return cls(files, {path: (*node.numbers, node.mode) for path, node in nodes if node.numbers})


@dataclass(frozen=True, slots=True)
class StoredProcess:
    pid: int
    start_ticks: int
    boot_id: str


def daemons_on_host(host: Host, prefix: str = "") -> set[str]:
    """Return the names of the daemons that run, or of which anything is left."""
    return {name.partition(".")[0] for name in host.names(DAEMONS, f"{prefix}*") if name[0] != "."}


class Daemon:
    """Starts, finds and ends one daemon. With no state it only looks. It raises DaemonError and OSError."""

    def __init__(self, state: State | None, host: Host, name: str) -> None:
        self.name = name
        self.directory = under(DAEMONS, name)
        self.log = under(self.directory, "log")
        self._state = state
        self._host = host
        self._writer = HostWriter(host)
        file = FileFormat(f"{self.directory}.json", StoredProcess, durable=False, may_bar=False)
        self._store = Store(host, file, state.findings.report if state else None)
        self._process: StoredProcess | None = None
        with suppress(OSError):
            self._process = self._store.load()
        # Where the record is lost, the daemon is the oldest process of its cgroup.
        self._process = self._process or min(
            filter(None, map(self._identify, self._members())), key=lambda it: it.start_ticks, default=None
        )

    @property
    def pid(self) -> int | None:
        """Return the daemon's process ID, or None if it does not run."""
        if self._process and self._identify(self._process.pid) == self._process:
            return self._process.pid
        if (child := _children.get(self.name)) and start_ticks(child.pid) is None:
            # Its other threads may still be ending, so a poll could come too early.
            threading.Thread(target=_children.pop(self.name).wait, name="reaper", daemon=True).start()
        return None

    @property
    def arguments(self) -> list[str]:
        with suppress(OSError):
            return os.fsdecode(Path(f"/proc/{self.pid}/cmdline").read_bytes()).split("\0")[1:-1]
        return []

    def path(self, name: str) -> str:
        """Return the path by which the daemon knows one of its files. A socket's path must be short."""
        return under(self.directory, name) if self._host.is_live else name

    async def make_directory(self, size_bytes: int, driver: DriverFiles) -> None:
        """Make the daemon's tmpfs if it has none, and link the driver's files into it."""
        self._writer.directory(self.directory)
        if self._host.is_live and not self._is_mounted():
            await off_loop(_ask_launcher, "mount_tmpfs", path=self.directory, size=size_bytes)
            if not self._is_mounted():
                await off_loop(_ask_launcher, "unmount", path=self.directory)
                raise DaemonError("mounts in the host's /run do not reach the agent's pod")
        if label := container_file_label(self._host):
            with suppress(OSError):  # a policy that forbids this may let the clients in without it
                self._writer.label(self.directory, label)
        # The driver's real directory also holds that system's libc, and so must not be on the library path.
        for name, path in driver.files.items():
            self._writer.link(under(self.directory, "driver", name), path)

    async def start(
        self, words: Sequence[str], env: Mapping[str, str], driver: DriverFiles, binds: Mapping[str, str]
    ) -> None:
        """Start one of the driver's programs. `binds` covers paths with the daemon's own files."""
        await self.kill()
        with self._writer.place(self.log).open("ab") as log:
            _children[self.name] = child = subprocess.Popen(  # noqa: ASYNC220
                _LAUNCHER, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True, env={}
            )
        assert child.stdin is not None
        with child.stdin:
            # The launcher waits for its request, so no daemon runs without a record.
            self._process = self._identify(child.pid)
            if not (self._process and await self._store.commit(self._process)):
                raise DaemonError(f"{self._store.path} cannot be written")
            links = self.path("driver")
            request: dict[str, Any] = {
                "directory": str(self._host.local(self.directory)),
                "command": [f"{links}/{words[0]}", *words[1:]],
                "env": {"PATH": f"{links}:/usr/bin:/bin", "LD_LIBRARY_PATH": links, **env},
                "on_host": None,
            }
            if self._host.is_live:
                joined, prefix = self._placement(child.pid)
                sources = {target: self.path(name) for target, name in binds.items()}
                request["on_host"] = {"cgroups": joined, "nodes": driver.nodes, "binds": sources}
                request |= {"directory": self.directory, "command": [*prefix, *request["command"]]}
            child.stdin.write(json.dumps(["run", request]).encode())

    async def ask(self, words: Sequence[str], env: Mapping[str, str], text: str = "") -> str:
        """Run the program that talks to the daemon, in the daemon's directory, and return what it prints."""
        directory = self._host.local(self.directory)
        command = [str(directory / "driver" / words[0]), *words[1:]]
        env = {"LD_LIBRARY_PATH": str(directory / "driver"), **env}
        return await off_loop(_output, text.strip() or " ".join(words), command, text, env, directory)

    async def ask_beside(self, words: Sequence[str]) -> str:
        """Do the same in the daemon's own namespaces, for a program that needs its network or its /etc."""
        if not self._host.is_live:
            return await self.ask(words, {})
        if not (pid := self.pid):
            raise DaemonError("it does not run")
        links = self.path("driver")
        request = {
            "pid": pid,
            "command": [f"{links}/{words[0]}", *words[1:]],
            "env": {"LD_LIBRARY_PATH": links},
        }
        return await off_loop(
            _output, " ".join(words), _LAUNCHER, json.dumps(["run_beside", request]), {}, None
        )

    def signal(self, number: int) -> None:
        if pid := self.pid:
            os.kill(pid, number)

    async def kill(self) -> None:
        """End the daemon and all that it has started."""
        with anyio.move_on_after(_KILL_SECONDS):
            while processes := self._members() | ({-pid} if (pid := self.pid) else set()):
                for each in processes:
                    with suppress(ProcessLookupError):
                        os.kill(each, signal.SIGKILL)
                await anyio.sleep(0.01)
            self.report(None)
            return
        raise DaemonError("its processes outlive SIGKILL, so they are stuck in the kernel")

    async def remove(self) -> None:
        """End the daemon, and remove its cgroup, its tmpfs and its record."""
        await self.kill()
        if self._host.is_live:
            await self._remove_cgroup()
            while self._is_mounted():
                await off_loop(_ask_launcher, "unmount", path=self.directory)
        self._store.remove()
        await self._store.written()
        await off_loop(self._writer.remove_tree, self.directory)

    def report(self, purpose: str | None, *, blocks_resets: bool = False) -> None:
        """Show the daemon in `status` and in the metrics, and keep its log small."""
        if self._state is None:
            return
        others = {name: it for name, it in self._state.daemons.current.items() if name != self.name}
        if purpose and (pid := self.pid):
            memory = next((cgroups.memory_bytes(self._host, each) for each in self._cgroups()), None)
            others[self.name] = DaemonReport(purpose, pid, memory, self.log, blocks_resets)
            log = self._host.local(self.log)
            with suppress(OSError):
                if log.stat().st_size > _MAX_LOG_BYTES:
                    self._writer.write(HostPath(f"{self.log}.1"), _tail(log, _MAX_LOG_BYTES))
                    os.truncate(log, 0)
        self._state.daemons.set(others)

    def last_words(self) -> str:
        """Return the log's last line."""
        with suppress(OSError):
            return _tail(self._host.local(self.log), 300).decode(errors="replace").strip().rpartition("\n")[2]
        return ""

    async def _remove_cgroup(self) -> None:
        """Remove our own cgroup. A process that is ending is no longer listed there, but keeps it busy."""
        deadline = anyio.current_time() + _KILL_SECONDS
        while True:
            try:
                return self._writer.remove_directory(self._own_cgroup())
            except OSError as error:
                if error.errno != errno.EBUSY or anyio.current_time() > deadline:
                    raise
            await anyio.sleep(0.01)
            await self.kill()

    def _placement(self, pid: int) -> tuple[list[HostPath], list[str]]:
        """Return the cgroups that the launcher joins, and the words that go before the daemon's command."""
        # With version 1, neither systemd nor we manage every hierarchy, and the runtime may kill by any.
        roots = cgroups.split_hierarchies(self._host)
        systemd_run = next(filter(self._host.resolve, _SYSTEMD_RUN), None)
        if systemd_run and self._host.resolve("/run/systemd/system"):
            # systemd removes an empty scope a moment later, so each start takes a new name.
            unit = f"--unit=gpu-node-agent-{self.name}-{pid}"
            return roots, [systemd_run, "--scope", "--quiet", "--collect", "--slice=system.slice", unit]
        self._writer.directory(self._own_cgroup())
        return [*roots, self._own_cgroup()], []

    def _own_cgroup(self) -> HostPath:
        return under(cgroups.memory_hierarchy(self._host), f"gpu-node-agent-{self.name}")

    def _cgroups(self) -> list[HostPath]:
        scopes = f"{cgroups.memory_hierarchy(self._host)}/system.slice/gpu-node-agent-{self.name}-*.scope"
        return [*self._host.glob(scopes), self._own_cgroup()] if self._host.is_live else []

    def _members(self) -> set[int]:
        listed = (self._host.text(under(cgroup, "cgroup.procs")).split() for cgroup in self._cgroups())
        return {int(pid) for pids in listed for pid in pids} - {0}

    def _identify(self, pid: int) -> StoredProcess | None:
        ticks = start_ticks(pid)
        return None if ticks is None else StoredProcess(pid, ticks, self._host.text(BOOT_ID))

    def _is_mounted(self) -> bool:
        return os.path.ismount(self._host.local(self.directory))


def _ask_launcher(action: str, **arguments: object) -> None:
    _output(action, _LAUNCHER, json.dumps([action, arguments]), {}, None)


def _output(
    what: str, command: Sequence[str], text: str, env: Mapping[str, str], directory: Path | None
) -> str:
    try:
        done = subprocess.run(
            command,
            input=text,
            env=env,
            cwd=directory,
            capture_output=True,
            errors="replace",
            timeout=_COMMAND_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise DaemonError(f"`{what}` got no answer") from None
    if done.returncode:
        raise DaemonError(f"`{what}` failed: {' '.join((done.stdout + done.stderr).split())[:300]}")
    return done.stdout.strip()


def _tail(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - size))
        return file.read(size)
