"""What the health plugin tells the rest of the agent, besides its findings."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class ErrorCounts:
    """Since the agent started. An error that comes both as an event and as a log line counts once."""

    xids: Mapping[tuple[str, int], int] = field(default_factory=dict)
    """By GPU UUID and code."""
    last_xid: Mapping[str, tuple[int, str]] = field(default_factory=dict)
    """By GPU UUID, the code and its meaning."""
    sxids: Mapping[int, int] = field(default_factory=dict)
