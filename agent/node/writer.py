"""The one writer of the Node. It writes only differences, and a heartbeat every few minutes."""

import random
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import anyio

from agent.core.reconcile import Backoff, reconcile, until
from agent.kube.api import JSON_PATCH, Api, Json, Target
from agent.kube.errors import ApiError
from agent.kube.patches import Key, Patch, heartbeat_patch, keys_of, next_patch, part_of
from agent.kube.watch import Watch
from agent.model import problems
from agent.model.findings import Finding
from agent.model.node import READY_CONDITION, NodeView
from agent.model.text import counted
from agent.state.node import Wishes
from agent.state.shared import State

# How long to wait for the watch to show a change that we know of.
_ECHO_SECONDS = 1
# The same patch this often within the window means that somebody keeps undoing it.
_CONTEST_WRITES, _CONTEST_SECONDS = 5, 60

_MAX_NAMED_KEYS = 3
# The start of the message in chart/templates/admission-policy.yaml.
_OWN_POLICY = "gpu-node-agent may change only its own"
_EXTRA_KEYS = (
    "Add the key that the evidence names to the chart's admissionPolicy.extraKeys, if a plugin writes it, "
    "or if a mutating policy or webhook sets it on each write to a Node."
)

_HEARTBEAT_SECONDS = (240, 300)
_HEARTBEAT_RETRY_SECONDS = (30, 60)


class NodeWriter:
    """Patches the Node until it shows the labels, annotations, conditions and taints that are wished for."""

    def __init__(self, state: State, api: Api, watch: Watch) -> None:
        self._state = state
        self._api = api
        self._watch = watch
        self._retry = Backoff(0.5, 30)
        self._refused = RefusedKeys(api)
        self._next_heartbeat: float | None = None
        self._contested_until = 0.0
        self._recent: deque[tuple[float, Wishes, str]] = deque(maxlen=4 * _CONTEST_WRITES)

    async def run(self) -> None:
        await reconcile(self._step)

    async def _step(self) -> float | None:
        self._refused.expire()
        node, wishes = self._state.node.current, self._state.wishes.current
        patch = self._due(self._api.clock.timestamp())
        if node is None:
            return None
        if patch is None:
            return await self._rest(node, wishes)
        if self._is_contested(patch, wishes):
            await self._stand_back(patch, wishes)
        else:
            await self._write(node, patch, wishes)
        return 0

    def _due(self, now: str) -> Patch | None:
        node, wishes = self._state.node.current, self._state.wishes.current
        return next_patch(node, wishes.by_owner, now, self._refused.errors) if node else None

    async def _write(self, node: NodeView, patch: Patch, wishes: Wishes) -> None:
        timeless = self._due(now="")
        try:
            answer = await _send(self._api, node.name, patch)
        except ApiError as error:
            # A failed `test` operation only means that somebody else has changed the taints meanwhile.
            if patch.content == JSON_PATCH and error.status == 422 and await self._sees_newer(node):
                return
            try:
                await self._refused.add(node.name, patch, error)
            except ApiError as outage:
                await self._back_off(timeless, outage)
            return
        self._retry.reset()
        self._recent.append((anyio.current_time(), wishes, _subject(patch)))
        if not await self._sees_newer(node):
            # The watch is slow, dead or forbidden. With the old view, the agent would repeat the patch.
            self._watch.catch_up(answer)

    async def _sees_newer(self, node: NodeView) -> bool:
        return await until(lambda: self._state.node.current is not node, _ECHO_SECONDS)

    async def _back_off(self, failed: Patch | None, outage: ApiError) -> None:
        """Wait only while the same patch is due, so that one which times out does not hold up the next."""
        if not self._state.findings.current.first(problems.API_UNREACHABLE):  # the watch is usually first
            self._state.findings.report("kube/write", [outage.finding()])
        await anyio.sleep(outage.retry_after)
        await until(lambda: self._due(now="") != failed, self._retry.next())

    def _is_contested(self, patch: Patch, wishes: Wishes) -> bool:
        since, subject = anyio.current_time() - _CONTEST_SECONDS, _subject(patch)
        repeats = sum(when > since and was is wishes and what == subject for when, was, what in self._recent)
        return repeats >= _CONTEST_WRITES

    async def _stand_back(self, patch: Patch, wishes: Wishes) -> None:
        message = f"Another writer keeps changing {_subject(patch)} on the Node."
        self._state.findings.report("kube/contest", [problems.NODE_CONTESTED.found(message)])
        await until(lambda: self._state.wishes.current is not wishes, _CONTEST_SECONDS)
        self._contested_until = anyio.current_time() + _CONTEST_SECONDS

    async def _rest(self, node: NodeView, wishes: Wishes) -> float | None:
        """Send the heartbeat if it is due. Return the seconds until the writer next has work to do."""
        self._state.findings.report("kube/write", self._refused.findings())
        now, deadlines = anyio.current_time(), []
        present = node.conditions.get(READY_CONDITION)
        if present and any(w.conditions.get(READY_CONDITION) == present for w in wishes.by_owner.values()):
            # The first heartbeat is timed by the Node's last, so that a restart neither adds nor delays one.
            if self._next_heartbeat is None:
                last = now - self._api.clock.seconds_since(present.heard)
                self._next_heartbeat = last + random.uniform(*_HEARTBEAT_SECONDS)
            if self._next_heartbeat <= now:
                await self._send_heartbeat(node, wishes)
                return 0
            deadlines.append(self._next_heartbeat)
        if self._contested_until > now:
            deadlines.append(self._contested_until)
        else:
            self._state.findings.report("kube/contest")
        if retry_at := self._refused.schedule_retry():
            deadlines.append(retry_at)
        return min(deadlines) - now if deadlines else None

    async def _send_heartbeat(self, node: NodeView, wishes: Wishes) -> None:
        pause, findings = _HEARTBEAT_SECONDS, []
        try:
            await _send(
                self._api, node.name, heartbeat_patch(node, wishes.by_owner, self._api.clock.timestamp())
            )
        except ApiError as error:
            pause, findings = _HEARTBEAT_RETRY_SECONDS, [] if error.is_unreachable else [error.finding()]
        self._next_heartbeat = anyio.current_time() + random.uniform(*pause)
        self._state.findings.report("kube/heartbeat", findings)


class RefusedKeys:
    """The keys that the API server refuses to change. Patches leave them out until they are tried again."""

    def __init__(self, api: Api) -> None:
        self.errors: dict[Key, ApiError] = {}
        self._api = api
        self._retry = Backoff(0.5, 30)
        self._retry_at: float | None = None
        self._dry_runs = 0

    async def add(self, node: str, patch: Patch, error: ApiError) -> None:
        """Find by dry runs which keys of a failed patch are to blame. Raises ApiError in an outage."""
        if error.is_unreachable:
            raise error
        keys, blamed = keys_of(patch), {}
        if len(keys) > 1:
            # If the server refuses even an empty patch, its reason for that holds for every key.
            if refusal := await self._dry_run(node, patch, ()):
                error = refusal
            else:
                blamed = await self._bisect(node, patch, keys, error)
        self.errors |= blamed or dict.fromkeys(keys, error)

    def findings(self) -> list[Finding]:
        by_reason: dict[str, list[Key]] = {}
        for key, error in self.errors.items():
            by_reason.setdefault(str(error), []).append(key)
        return list(dict.fromkeys(_finding(self.errors[keys[0]], keys) for keys in by_reason.values()))

    def schedule_retry(self) -> float | None:
        """Return when the keys are tried again, if there are any. Call this once all else is written."""
        if not self.errors:
            self._retry.reset()
        elif self._retry_at is None:
            # A long search is repeated seldom, so that a fleet's load does not grow with the keys.
            self._retry_at = anyio.current_time() + self._retry.next() * max(1, self._dry_runs / 2)
        return self._retry_at

    def expire(self) -> None:
        if self._retry_at is not None and anyio.current_time() >= self._retry_at:
            self.errors, self._retry_at, self._dry_runs = {}, None, 0

    async def _bisect(self, node: str, patch: Patch, keys: list[Key], error: ApiError) -> dict[Key, ApiError]:
        if len(keys) == 1:
            return {keys[0]: error}
        blamed: dict[Key, ApiError] = {}
        for half in (keys[: len(keys) // 2], keys[len(keys) // 2 :]):
            if refusal := await self._dry_run(node, patch, half):
                blamed |= await self._bisect(node, patch, half, refusal)
        return blamed

    async def _dry_run(self, node: str, patch: Patch, keys: Sequence[Key]) -> ApiError | None:
        self._dry_runs += 1
        try:
            await _send(self._api, node, part_of(patch, keys), dryRun="All")
        except ApiError as error:
            if error.is_unreachable:
                raise
            return error
        return None


async def _send(api: Api, node: str, patch: Patch, **query: str) -> Json:
    return await api.call("patch", Target(patch.resource, node), patch.body, content=patch.content, **query)


def _subject(patch: Patch) -> str:
    if patch.content == JSON_PATCH:
        return "the taints"
    return ", ".join(key.name for key in keys_of(patch)[:_MAX_NAMED_KEYS])


def _finding(error: ApiError, keys: Sequence[Key]) -> Finding:
    finding = error.finding()
    if finding.code != problems.API_REFUSED.code:
        return finding
    named = ", ".join(f"the {key.kind.removesuffix('s')} {key.name}" for key in keys[:_MAX_NAMED_KEYS])
    if len(keys) > _MAX_NAMED_KEYS:
        named += f" and {counted(len(keys) - _MAX_NAMED_KEYS, 'more key')}"
    message = f"The API server refuses to change {named} on the Node: {error.detail}"
    return replace(finding, message=message, fix=_EXTRA_KEYS if _OWN_POLICY in error.detail else finding.fix)
