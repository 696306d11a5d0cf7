"""What the campaign has asked for and broken, which is all that the invariants may take as an excuse."""

from dataclasses import dataclass, field

from tests.chaos import scenario


@dataclass
class Tenant:
    """A pod of the churn."""

    name: str
    resource: str
    habit: str = "plain"
    leaves_at: int = 0
    dismissed: bool = False
    forgotten: bool = False
    """It was deleted with no grace period: by force, or just as it was being bound."""

    @property
    def has_claim(self):
        return self.resource in scenario.DRA

    @property
    def uses_mps(self):
        return self.resource == scenario.MPS or (self.resource, self.habit) == (scenario.CLAIM, "mps")


@dataclass
class Intent:
    config: str = scenario.FIRST_CONFIG
    layout: str = scenario.FIRST_LAYOUT
    tenants: dict[str, Tenant] = field(default_factory=dict)
    broken: set[int] = field(default_factory=set)
    """GPUs with a fault that nobody has mended."""
    unreadable: set[int] = field(default_factory=set)
    """Those of them that NVML cannot read."""
    excluded: set[int] = field(default_factory=set)
    paused: bool = False
    """The device plugin."""
    unwritable: bool = False
    """The state directory."""
    unrecorded: set[str] = field(default_factory=set)
    """The pods that ran while it was, so that a later agent may find a stale role for their GPU."""
    layout_may_fail: bool = False
    """Something has stood in the way of the layout, and the agent's next try is a minute away."""
    half_made: dict[int, set[str]] = field(default_factory=dict)
    """The GPUs on which a change of layout is stuck, with the MIG devices that it may leave alone."""
    killed: set[int] = field(default_factory=set)
    """The containers, by pid, that a fault itself has ended."""
