"""This module streams the changes to one kind of object to the stand-in API server's watches."""

import asyncio
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

import anyio
from aiohttp import web

from agent.sim.cluster.objects import Json, RefusalError

View = Callable[[Json], Json | None]
"""Returns an object as one watch sees it, or None if the watch's selector excludes it."""


class WatchFeed:
    """Keeps the history of changes to one kind of object, and sends each change to the open watches."""

    def __init__(self, changed: asyncio.Event) -> None:
        self.version = self._oldest = 1
        self.watches: list[asyncio.Queue[Json | None]] = []
        self._events: list[Json] = []
        self._changed = changed
        self._is_current = asyncio.Event()
        self._is_current.set()

    def publish(self, kind: str, found: Json) -> Json:
        """Send a change to the watches, and return the object with its new resource version."""
        self.version += 1
        found = found | {"metadata": found["metadata"] | {"resourceVersion": str(self.version)}}
        self._events.append({"type": kind, "object": found})
        self._broadcast(self._events[-1])
        return found

    def bookmark(self) -> str:
        self.version += 1
        self._broadcast({"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": str(self.version)}}})
        return str(self.version)

    @contextmanager
    def lagging(self) -> Iterator[None]:
        self._is_current = asyncio.Event()
        try:
            yield
        finally:
            self._is_current.set()

    def end_watches(self) -> None:
        self._broadcast(None)

    def forget(self) -> None:
        """End the watches and drop the history, so that a watch that resumes gets 410."""
        self.end_watches()
        self.version += 1
        self._oldest = self.version

    async def serve(
        self, http: web.BaseRequest, present: Iterable[Json], view: View = lambda found: found
    ) -> web.StreamResponse:
        """Stream events to one watch.

        If it gives no resource version, it first gets the `present` objects.
        """
        queue = asyncio.Queue[Json | None]()
        for event in self._missed(int(http.query.get("resourceVersion") or 0), present):
            queue.put_nowait(event)
        self.watches.append(queue)
        try:
            response = web.StreamResponse()
            await response.prepare(http)
            seconds = int(http.query.get("timeoutSeconds", 3600))
            with suppress(ConnectionResetError), anyio.move_on_after(seconds):  # The client may disconnect.
                while event := await queue.get():
                    await self._is_current.wait()
                    if event["type"] not in ("BOOKMARK", "ERROR"):
                        event = event | {"object": view(event["object"])}
                    if event["object"]:
                        await response.write(json.dumps(event).encode() + b"\n")
            return response
        finally:
            self.watches.remove(queue)
            self._changed.set()

    def _missed(self, since: int, present: Iterable[Json]) -> list[Json | None]:
        if not since:
            return [{"type": "ADDED", "object": found} for found in present]
        if since < self._oldest:
            return [{"type": "ERROR", "object": RefusalError(410, "too old resource version").status}, None]
        return [each for each in self._events if int(each["object"]["metadata"]["resourceVersion"]) > since]

    def _broadcast(self, event: Json | None) -> None:
        for watch in self.watches:
            watch.put_nowait(event)
        self._changed.set()
