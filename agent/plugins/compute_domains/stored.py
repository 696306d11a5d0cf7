"""The stored form of the claim that has this node's channel. Its fields are the format."""

from dataclasses import dataclass
from typing import Any

from pydantic import NonNegativeInt

from agent.plugin import Context, FileFormat
from agent.plugin.loops import Cell
from agent.plugin.model import Claim, Subject


@dataclass(frozen=True, slots=True)
class ChannelClaim:
    uid: str
    namespace: str
    name: str
    request: str
    pods: tuple[tuple[str, str], ...]
    """Each has a name and a UID."""
    domain: str
    has_all_channels: bool
    clique: str | None
    host_managed: bool
    index: NonNegativeInt | None = None
    """The node's place in its clique, once it has joined."""
    ready_in: str | None = None
    """The boot in which the claim was prepared."""
    is_ending: bool = False
    """It is unprepared, but the node has yet to leave its clique."""

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    def as_claim(self) -> Claim:
        pods = tuple(Subject(self.namespace, *pod) for pod in self.pods)
        return Claim(self.uid, self.namespace, self.name, pods)


# The kubelet does not prepare a running pod's claim again, so nothing but the copy can restore a lost record.
CLAIMS = FileFormat("channel-claims.json", tuple[ChannelClaim, ...], may_bar=False, has_copy=True)


class ChannelClaims(Cell[tuple[ChannelClaim, ...]]):
    """The claims, which are stored and shown to the rest of the agent whenever they change."""

    def __init__(self, context: Context[Any]) -> None:
        self._store = context.store(CLAIMS)
        self._shown = context.state.channel_claims
        super().__init__(self._store.load() or ())
        self._save()
        self.feeds(self._save)

    @property
    def are_on_record(self) -> bool:
        """Say whether the claims are known. They are not if both files are lost."""
        return self._store.has_content

    async def written(self) -> None:
        await self._store.written()

    def remove_files(self) -> None:
        self._store.remove()

    def _save(self) -> None:
        if self._value or self._store.has_content:
            self._store.save(self._value)
        self._shown.set(tuple(map(str, self._value)))
