"""The cluster's side of a change: the Node's labels, third-party clients, and eviction."""

from collections.abc import Callable, Iterator
from time import monotonic

import anyio

from agent.kube.api import Json, Target
from agent.kube.errors import ApiError
from agent.metrics import Family, labels
from agent.model import problems
from agent.model.coordination import DEPLOY
from agent.model.devices import Gpu
from agent.model.holders import Hold
from agent.model.node import PREFIX, Event, NodeView, Subject, Wish
from agent.model.text import printable
from agent.plugin import Context
from agent.services.mig.audience import Audience, Outcome, Stage
from agent.settings.mig import MigSettings
from agent.state.plugins import Phase

STATE_LABEL = "nvidia.com/mig.config.state"
REASON, SECONDS = f"{PREFIX}mig-reason", f"{PREFIX}mig-seconds"
_PAUSED = "paused-for-mig-change"
# By component, the plugin of ours that does its job. While that runs, the label is ours and is left alone.
_CLIENTS = {
    "client": "",
    "dcgm": "",
    "nvsm": "",
    "dcgm-exporter": "metrics",
    "device-plugin": "device_plugin",
    "gpu-feature-discovery": "labeller",
}
# Without leave to list pods, they get a pod's usual grace period.
_BLIND_SECONDS = 30
_EVICT_AGAIN_SECONDS = 5
_ECHO_SECONDS = 10
_BUCKETS = (1, 5, 30, 120, 600, 3600)


class Cluster(Audience):
    def __init__(self, context: Context[MigSettings], let_pass: Callable[[tuple[Gpu, ...]], None]) -> None:
        self.wants: Callable[[], bool] = lambda: True
        self.echo: Callable[[str], None] = lambda _: None
        """Also gets each line, for somebody at a terminal."""
        self._config: str | None = None
        self._let_pass = let_pass
        self._context = context
        self._said: tuple[Stage, str] | None = None
        self._seconds: float | None = None
        self._pausing_since: float | None = None
        self._evictions: dict[Subject, tuple[float, str]] = {}

    def still_wants(self) -> bool:
        return self.wants()

    def judged(self, gpus: tuple[Gpu, ...]) -> None:
        self._let_pass(gpus)

    def follow(self, label: str | None) -> None:
        """Without a label the Node gets no state."""
        earlier, self._config = self._config, label
        if label is None and (earlier or self._said is None) and self._context.state.node.current:
            self.conclude(None)

    def keep_clients_paused(self, paused: bool) -> None:
        self._pausing_since = (self._pausing_since or monotonic()) if paused else None

    def tell(self, stage: Stage, reason: str, seconds: float | None = None) -> None:
        context = self._context
        if (stage, reason) != self._said or seconds is not None:
            self._said = (stage, reason)
            failed = stage is Stage.FAILED
            findings = [problems.MIG_FAILED.found(reason)] if failed and self._config else []
            context.report(findings, topic="outcome")
            if not findings:  # a finding is logged, and gets its Event
                context.log.info(reason, state=stage)
            if not findings or seconds is not None:
                took = "" if seconds is None else f" It took {seconds:.1f} s."
                context.announce(Event(f"Mig{stage.capitalize()}", reason + took, warning=failed))
            if stage is Stage.PENDING:
                self.echo(reason)
        self._wish()

    def progress(self, step: str) -> None:
        self._context.log.info("A step of a MIG change", step=step)
        self.echo(step)

    def count(self, outcome: Outcome) -> None:
        if outcome.seconds is not None:
            self._seconds, metrics = outcome.seconds, self._context.metrics
            metrics.counter("gpu_agent_mig_changes_total", "MIG changes.").add(result=outcome.stage)
            metrics.histogram(
                "gpu_agent_mig_change_duration_seconds", "From plan to end, with waiting.", _BUCKETS
            ).observe(outcome.seconds)

    def conclude(self, outcome: Outcome | None) -> None:
        """None: nothing is asked for, or no longer."""
        if outcome is None or outcome.stage is not Stage.REBOOTING:
            self._pausing_since, self._evictions = None, {}
        if outcome:
            self.count(outcome)
            self.tell(outcome.stage, outcome.reason, outcome.seconds)
        else:
            self._said = None
            self._context.report(topic="outcome")
            self._wish()

    def stand_down(self) -> None:
        """The plugin is paused, or has failed. Other clients must not wait for it."""
        if self._said and self._said[0] is Stage.PENDING:
            self._said, self._pausing_since = (Stage.PENDING, "The agent's MIG plugin has stopped."), None
            self._wish()

    def families(self) -> Iterator[Family]:
        if self._said:
            stage, reason = self._said
            samples = [(labels(state=each, config=self._config), each is stage) for each in Stage]
            yield Family("gpu_agent_mig_state", "gauge", "1 for the state of the MIG config.", samples)
            yield Family(
                "gpu_agent_mig_info", "gauge", "The reason for it.", [(labels(reason=reason[:200]), 1)]
            )

    async def make_way(self, holds: list[Hold]) -> str:
        self.keep_clients_paused(False)  # monitoring is not kept off while pods take their time
        self._wish()
        if not self._context.settings.evict:
            return ""
        pods = dict.fromkeys(hold.pod for hold in holds if hold.pod and hold.pod.name)
        for pod in pods:
            if monotonic() > self._evictions.get(pod, (0, ""))[0]:
                self._evictions[pod] = (monotonic() + _EVICT_AGAIN_SECONDS, await self._evict(pod))
        return " ".join(dict.fromkeys(self._evictions[pod][1] for pod in pods))

    async def clients_in_the_way(self) -> str | None:
        node = self._context.state.node.current
        keys = [key for key in self._client_labels() if node and node.labels.get(key) in ("true", _PAUSED)]
        if node is None or not keys:
            return None
        self._pausing_since = self._pausing_since or monotonic()
        self._wish()
        waited, limit = monotonic() - self._pausing_since, self._context.settings.client_timeout
        try:
            pods = await self._context.api.call(
                "list", Target("pods"), fieldSelector=f"spec.nodeName={node.name}"
            )
        except ApiError:
            return (
                "Giving the paused GPU clients time to end." if waited < min(limit, _BLIND_SECONDS) else None
            )
        left = [pod["metadata"]["name"] for pod in pods.get("items") or () if _is_client(pod, keys)]
        return (
            f"Waiting for the GPU clients {', '.join(left[:5])} to end." if left and waited < limit else None
        )

    async def before_reboot(self) -> None:
        with anyio.move_on_after(_ECHO_SECONDS), self._context.bus.subscribe(NodeView) as changes:
            async for _ in changes:
                node = self._context.state.node.current
                if node is None or self._config is None or node.labels.get(STATE_LABEL) == Stage.REBOOTING:
                    return

    async def _evict(self, pod: Subject) -> str:
        eviction: Json = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
        if pod.uid:  # not a new pod of the same name
            eviction["deleteOptions"] = {"preconditions": {"uid": pod.uid}}
        try:
            await self._context.api.call("create", Target("pods/eviction", pod.name, pod.namespace), eviction)
        except ApiError as error:
            if error.status == 429:
                return f"A disruption budget keeps {pod.namespace}/{pod.name} from being evicted."
            if error.status not in (404, 409):
                return f"Eviction fails: {error.finding().message}"
        return "Evicting."

    def _client_labels(self) -> list[str]:
        plugins = self._context.state.plugins.current.by_name
        ours = {name for name, status in plugins.items() if status.phase is not Phase.DISABLED}
        return [DEPLOY + component for component, plugin in _CLIENTS.items() if plugin not in ours]

    def _wish(self) -> None:
        swap = ("true", _PAUSED) if self._pausing_since else (_PAUSED, "true")
        wish = Wish(swapped_labels=dict.fromkeys(self._client_labels(), swap))
        if self._said and self._config:
            node = self._context.state.node.current
            seconds = (
                f"{self._seconds:.1f}"
                if self._seconds is not None
                else node and node.annotations.get(SECONDS)
            )
            annotations = {REASON: printable(self._said[1])[:2000], **({SECONDS: seconds} if seconds else {})}
            wish = Wish(
                {STATE_LABEL: self._said[0].value},
                annotations=annotations,
                swapped_labels=wish.swapped_labels,
            )
        self._context.wish(wish)


def _is_client(pod: Json, keys: list[str]) -> bool:
    """Only a DaemonSet's pod goes when its label does."""
    owners = pod["metadata"].get("ownerReferences") or ()
    return any(owner["kind"] == "DaemonSet" for owner in owners) and bool(
        pod["spec"].get("nodeSelector", {}).keys() & keys
    )
