"""The agent's own versioned JSON files. A file that cannot be read is never overwritten."""

import asyncio
import errno
import os
import posixpath
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from time import time
from typing import Any, Generic, TypeVar

import orjson
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from agent.host.blocking import off_loop
from agent.host.looks import UnreadableError, look
from agent.host.tree import Host
from agent.host.writer import HostWriter
from agent.model import problems
from agent.model.findings import Finding
from agent.model.paths import RUN_DIR, STATE_DIR, HostPath, under

T = TypeVar("T")
Report = Callable[[str, list[Finding]], None]
Migration = Callable[[Any], Any]

adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)
"""Checks JSON data, and converts it to a stored type. It is built on first use, which is slow."""
# These are kept by file for the whole process, since a plugin that restarts makes a new Store.
# A value of None asks for the file to be removed.
_unwritten: dict[str, tuple["Store[Any]", Any]] = {}
_writers: dict[str, asyncio.Task[None]] = {}
_retries: dict[str, asyncio.TimerHandle] = {}
_RETRY_SECONDS = 5


@dataclass(frozen=True, slots=True)
class FileFormat(Generic[T]):
    """One kind of stored file. Every later release must be able to read it."""

    name: str
    """A name in the state directory, or a whole path."""
    kind: type[T]
    """A type that is used for nothing else, so that no other change can alter the format."""
    version: int = 1
    migrations: Mapping[int, Migration] = field(default_factory=dict)
    """For each earlier version, the function that turns its data into the next version's."""
    durable: bool = True
    """It is synced to disk, and so outlasts a power cut."""
    may_bar: bool = True
    """No GPU is on offer while the file is unreadable."""
    write_ahead: bool = False
    """It records steps before they are taken, so a write that the disk refuses has no fallback."""
    has_copy: bool = False
    """A copy in /run stands in until the reboot, if the file is damaged or gone."""


class Store(Generic[T]):
    """Reads and writes one file. Writes happen off the event loop, in order.

    The agent works on when a write fails, and `report` is told. The value then goes to a fallback in /run,
    so that only a reboot loses it. With no `report`, the file is only read.
    """

    def __init__(self, host: Host, file: FileFormat[T], report: Report | None = None) -> None:
        self.path = HostPath(posixpath.join(STATE_DIR, file.name))
        self._host = host
        self._file = file
        self._report = report
        self._key = f"{host.root}:{self.path}"
        self._written_to = self.path
        self._saved: T | None = None
        self._may_fall_back = file.durable and not file.write_ahead and not posixpath.isabs(file.name)
        self._has_fallback = False
        self._copy: Store[T] | None = None
        if file.has_copy:
            in_run = replace(file, name=under(RUN_DIR, file.name), durable=False, has_copy=False)
            self._copy = Store(host, in_run, report)

    def load(self) -> T | None:
        """Return None if there is no file, or a damaged one, which is set aside. Raises UnreadableError."""
        value = self._load_own()
        if self._copy and value is not None:
            self._copy.save(value)  # a reboot has removed it
        elif self._copy and (value := self._copy.load()) is not None:
            self._enqueue(value)
        return value

    @property
    def has_content(self) -> bool:
        """Say whether this store has read or written a value, or is about to write one."""
        return self._saved is not None or self._has_fallback or self._key in _unwritten

    def save(self, value: T) -> None:
        """Start to write. The latest value wins, and one that is already on disk costs nothing."""
        if self._copy:
            self._copy.save(value)
        if value == self._saved and not self._has_fallback and self._key not in _unwritten:
            self._tell("write", None)  # what could not be written is no longer wanted
        else:
            self._enqueue(value)

    def remove(self) -> None:
        """Start to remove the file, after any write that is under way."""
        if self._copy:
            self._copy.remove()
        self._enqueue(None)

    async def written(self) -> T | None:
        """Wait for the writes that are under way, and return what is on disk then."""
        if writer := _writers.get(self._key):
            await asyncio.wait([writer])
        return self._saved

    async def commit(self, value: T) -> bool:
        """Write, and return whether the value is on disk."""
        self.save(value)
        return await self.written() == value

    async def probe(self) -> None:
        """Raise OSError if the file could not be written now."""
        await self.written()
        await off_loop(HostWriter(self._host).probe, self._written_to)

    def _enqueue(self, value: T | None) -> None:
        if self._report:
            if retry := _retries.pop(self._key, None):
                retry.cancel()
            _unwritten[self._key] = self, value
            if self._key not in _writers:
                _writers[self._key] = asyncio.create_task(_keep_writing(self._key))

    def _load_own(self) -> T | None:
        if self._key in _unwritten:
            earlier, pending = _unwritten[self._key]
            self._written_to = earlier._written_to
            return pending  # type: ignore[no-any-return]
        try:
            value = self._load()
        except UnreadableError as error:
            finding = problems.STATE_UNREADABLE.found(f"Cannot read {self.path}: {error.strerror}.")
            self._tell("open", replace(finding, withholds=self._file.may_bar))
            raise
        self._tell("open", None)
        self._saved = None if self._has_fallback else value
        if self._has_fallback and value is not None:  # the disk may take it by now
            self._enqueue(value)
        return value

    def _load(self) -> T | None:
        fallback = self._current_fallback()
        self._has_fallback = fallback is not None
        document = self._read(self.path)
        is_newer = document is not None and document["version"] > self._file.version
        # A newer release's file stays as it is. Ours then goes beside it, and the later one counts.
        self._written_to = HostPath(f"{self.path}.v{self._file.version}") if is_newer else self.path
        path = fallback or self._latest_on_disk()
        if path != self.path:
            document = self._read(path)
        if document is None:
            return None
        try:
            data = document["data"]
            for version in range(document["version"], self._file.version):
                data = self._file.migrations[version](data)
            value: T = adapter(self._file.kind).validate_python(data)
        except (ValueError, LookupError, TypeError) as error:
            if document["version"] > self._file.version:
                reason = f"a newer release wrote it, in version {document['version']}"
                raise UnreadableError(errno.EPROTO, reason, path) from None
            self._set_aside(path, error)
            return None
        return value

    def _read(self, path: HostPath) -> dict[str, Any] | None:
        if (content := self._host.read(path)) is None:
            reached, missing = self._host.resolve_partly(path)
            look(_refuse_if_denied, str(self._host.local(under(reached, *missing))))
            return None
        try:
            document: dict[str, Any] = orjson.loads(content)  # unlike json, it refuses NaN
            if type(document["version"]) is not int or document["version"] < 1:
                raise ValueError("it has no version")
        except (ValueError, LookupError, TypeError) as error:
            self._set_aside(path, error)
            return None
        return document

    def _latest_on_disk(self) -> HostPath:
        copies = (HostPath(f"{self.path}.v{version + 1}") for version in range(self._file.version))
        return max((self.path, *copies), key=self._modified)

    def _current_fallback(self) -> HostPath | None:
        """Return the fallback, unless the file that it replaces has been rewritten or deleted since.

        It names that file's modification time. Which of the two is later says nothing after a clock step.
        """
        for version in range(self._file.version, 0, -1) if self._may_fall_back else ():
            if self._host.entry(path := self._fallback(version)) and (document := self._read(path)):
                on_disk = self._modified(self._latest_on_disk())
                if document.get("replaces", on_disk) == on_disk:
                    return path
        return None

    def _fallback(self, version: int) -> HostPath:
        return under(RUN_DIR, "unsaved", f"{self._file.name}.v{version}")

    def _modified(self, path: HostPath) -> int:
        entry = self._host.entry(path)
        return entry.version[1] if entry else -1

    def _write(self, value: T | None) -> None:
        fallback = self._fallback(self._file.version) if self._may_fall_back else None
        try:
            self._put(self._written_to, value)
        except OSError:
            if fallback:
                self._has_fallback = True
                with suppress(OSError):
                    self._put(fallback, value, replaces=self._modified(self._latest_on_disk()))
            raise
        if fallback:
            self._put(fallback, None)
            self._has_fallback = False

    def _put(self, path: HostPath, value: T | None, **header: int) -> None:
        writer, file = HostWriter(self._host), self._file
        if value is None:
            writer.remove(path)
            return
        # No adapter is built for this, so a node that only writes a file never pays for one.
        options = orjson.OPT_INDENT_2 | orjson.OPT_NON_STR_KEYS
        text = orjson.dumps({"version": file.version, **header, "data": value}, to_jsonable_python, options)
        writer.write(path, text + b"\n", durable=file.durable)

    def _set_aside(self, path: HostPath, error: Exception) -> None:
        if self._report is None:
            return
        aside, writer = HostPath(f"{path}.damaged-{int(time())}"), HostWriter(self._host)
        try:
            writer.place(path).rename(writer.place(aside))
            fate = f"It is kept as {posixpath.basename(aside)}."
        except OSError as refusal:
            fate = f"It cannot be set aside: {refusal.strerror}."
        why = str(error).partition("\n")[0]
        self._tell("read", problems.STATE_DAMAGED.found(f"{path} cannot be read. {fate}", evidence=[why]))

    def _tell(self, topic: str, finding: Finding | None) -> None:
        if self._report:
            self._report(f"store/{self.path}/{topic}", [finding] if finding else [])


async def flush_stores(seconds: float) -> None:
    """Wait for every write that is under way, as a process must before it ends."""
    if _writers:
        await asyncio.wait(list(_writers.values()), timeout=seconds)


async def _keep_writing(key: str) -> None:
    try:
        while pending := _unwritten.get(key):
            store, value = pending
            try:
                await off_loop(store._write, value)
            except (OSError, orjson.JSONEncodeError) as error:
                message = f"Cannot write {store.path}: {getattr(error, 'strerror', error)}."
                store._tell("write", problems.STATE_NOT_SAVED.found(message))
                # A reboot would lose the fallback, and bring the outdated file back.
                if store._has_fallback and _unwritten[key] is pending:
                    loop = asyncio.get_running_loop()
                    _retries[key] = loop.call_later(_RETRY_SECONDS, store._enqueue, value)
            else:
                store._saved = value
                store._tell("write", None)
            if _unwritten[key] is pending:
                del _unwritten[key]
    finally:
        del _writers[key]


def _refuse_if_denied(path: str) -> None:
    """Raise if the path may not be read. `Host` treats such a file as absent."""
    with suppress(FileNotFoundError, NotADirectoryError):
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
