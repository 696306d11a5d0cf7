"""One versioned JSON file of the agent's own. A damaged one is set aside, never lost."""

import json
import posixpath
from collections.abc import Callable
from functools import cache
from time import time
from typing import Any, Generic, TypeVar

import orjson
from pydantic import TypeAdapter

from agent.host.tree import Host
from agent.host.writer import HostWriter
from agent.model import problems
from agent.model.findings import Finding
from agent.model.paths import STATE_DIR, HostPath, under

T = TypeVar("T")
Report = Callable[[str, list[Finding]], None]

_VERSION = 1
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)  # not built before it is needed


class Store(Generic[T]):
    """Neither method raises. The agent works without its memory, and `report` is told that it does."""

    def __init__(
        self, host: Host, name: str, kind: type[T], report: Report | None = None, *, durable: bool = True
    ) -> None:
        """With no `report`, it is only read. Unless it is `durable`, a power cut may damage it."""
        self._durable = durable
        self.path = under(STATE_DIR, name) if "/" not in name else HostPath(name)
        self._host = host
        self._kind = kind
        self._report = report
        self._saved: T | None = None

    def load(self) -> T | None:
        content = self._host.read(self.path)
        if content is None:
            return None
        try:
            document = orjson.loads(content)  # which, unlike json, refuses NaN and lone surrogates
            if document["version"] != _VERSION:
                raise ValueError(f"version {document['version']!r} is not this release's")
            self._saved = self._schema().validate_python(document["data"])
        except (ValueError, LookupError, TypeError) as error:
            self._set_aside(content, str(error).partition("\n")[0])
            return None
        return self._saved

    def save(self, value: T) -> bool:
        """True if it is on disk. This is quick when nothing has changed, so call it at every turn."""
        if value == self._saved or self._report is None:
            self._tell("write", None)  # what could not be written is no longer wanted
            return value == self._saved
        document = {"version": _VERSION, "data": self._schema().dump_python(value, mode="json")}
        text = json.dumps(document, indent=1 if self._durable else None)  # json indents in pure Python
        try:
            HostWriter(self._host).write(self.path, text.encode() + b"\n", durable=self._durable)
        except OSError as error:
            self._tell(
                "write", problems.STATE_NOT_SAVED.found(f"Cannot write {self.path}: {error.strerror}.")
            )
            return False
        self._saved = value
        self._tell("write", None)
        return True

    def _schema(self) -> TypeAdapter[T]:
        return _adapter(self._kind)

    def _set_aside(self, content: bytes, why: str) -> None:
        if self._report is None:
            return
        aside = HostPath(f"{self.path}.damaged-{int(time())}")
        try:
            HostWriter(self._host).write(aside, content, durable=True)
            HostWriter(self._host).remove(self.path)
            fate = f"It is kept as {posixpath.basename(aside)}."
        except OSError as error:
            fate = f"It cannot be set aside: {error.strerror}."
        self._tell(
            "read", problems.STATE_DAMAGED.found(f"{self.path} cannot be read. {fate}", evidence=[why])
        )

    def _tell(self, topic: str, finding: Finding | None) -> None:
        if self._report:
            self._report(f"store/{self.path}/{topic}", [finding] if finding else [])
