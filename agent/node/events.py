"""Sends Events to the API server at a limited rate. A repeated Event only raises the first one's count."""

from hashlib import sha256

import anyio

from agent.core.reconcile import Backoff, RetryLaterError, reconcile
from agent.kube.api import MERGE, Api, Json, Target
from agent.kube.errors import ApiError
from agent.model.node import Event, NodeView
from agent.model.text import printable
from agent.state.shared import State

_BURST, _SECONDS_EACH = 25, 10
# Only errors about the Node may exceed the burst by this many, so that none waits behind a flood.
_RESERVE = 16
# How often to send an Event that the server fails, as when a webhook in its namespace is down.
_TRIES = 3
_MAX_COUNTED = 500
_MAX_MESSAGE = 1024
_TERMINATING = "because it is being terminated"


class EventSender:
    def __init__(self, state: State, api: Api) -> None:
        self._state = state
        self._api = api
        self._counts: dict[str, int] = {}
        self._paid_until = 0.0
        self._failures = 0

    async def run(self) -> None:
        await reconcile(self._send_next, wake_on=[self._state.events.posted], retry=Backoff(1, 60))

    async def _send_next(self) -> float | None:
        node, event = self._state.node.current, self._state.events.next()
        if not (node and event):
            return None
        if wait := self._take_turn(event):
            return wait  # a more urgent Event may come meanwhile
        findings = []
        try:
            await self._send(node, event)
        except ApiError as error:
            self._failures += not error.is_unreachable
            if error.is_outage and self._failures < _TRIES:  # the Node's watch reports an outage
                raise RetryLaterError(after=error.retry_after) from None
            findings = [error.finding()]
        self._state.findings.report("kube/events", findings)
        self._state.events.done(event)
        self._failures = 0
        return 0

    def _take_turn(self, event: Event) -> float:
        """Count the Event against the rate limit and return 0, or return the seconds that it must wait."""
        now = anyio.current_time()
        burst = _BURST + _RESERVE if event.urgent and event.pod is None else _BURST
        paid_until = max(self._paid_until, now) + _SECONDS_EACH
        wait = max(0, paid_until - now - burst * _SECONDS_EACH)
        if not wait:
            self._paid_until = paid_until
        return wait

    async def _send(self, node: NodeView, event: Event) -> None:
        body = _body(node, event, self._api.clock.timestamp())
        name, namespace = body["metadata"]["name"], body["metadata"]["namespace"]
        count = self._counts.get(name, 0) + 1
        try:
            if count == 1:
                await self._api.call("create", Target("events", namespace=namespace), body)
            else:
                again = {"count": count, "lastTimestamp": body["lastTimestamp"]}
                await self._api.call("patch", Target("events", name, namespace), again, content=MERGE)
        except ApiError as error:
            if error.status == 404 and count > 1:  # the server has expired the first Event
                del self._counts[name]
                await self._send(node, event)
                return
            if event.pod and (error.status == 404 or _TERMINATING in error.detail):
                return  # a pod can outlast its namespace, which then takes no Events
            if error.status != 409:  # 409 means that the agent sent it before a restart
                raise
        self._counts[name] = count
        if len(self._counts) > _MAX_COUNTED:
            del self._counts[next(iter(self._counts))]


def _body(node: NodeView, event: Event, now: str) -> Json:
    about: Json = {"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid}
    if pod := event.pod:
        about |= {"kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid}
    digest = sha256(repr((about, event.reason, event.message)).encode()).hexdigest()[:16]
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {
            "name": f"{about['name'][:200].rstrip('.-')}.{digest}",
            "namespace": about.get("namespace", "default"),
        },
        "involvedObject": about,
        "type": "Warning" if event.warning else "Normal",
        "reason": event.reason,
        "message": printable(event.message)[:_MAX_MESSAGE],
        "source": {"component": "gpu-node-agent", "host": node.name},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
