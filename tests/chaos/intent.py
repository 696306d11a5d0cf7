"""This module records what the campaign has asked for and broken. The invariants accept no other excuse."""

from dataclasses import dataclass, field, replace

from tests.chaos import scenario


@dataclass
class Tenant:
    """Describes a pod that the campaign has created. `habit` is its kind, as in `churn.HABITS`."""

    name: str
    resource: str
    habit: str = "plain"
    leaves_at: int = 0
    kills_before: int = 0
    """So many containers had been killed when it was created."""
    dismissed: bool = False
    evicted: bool = False
    """It is dismissed, but the agent is to evict it."""
    forgotten: bool = False
    """It was deleted with no grace period: by force, or just as it was being bound."""

    @property
    def has_claim(self):
        return self.resource in (*scenario.DRA, scenario.CHANNEL)

    @property
    def uses_mps(self):
        return self.resource == scenario.MPS or (self.resource, self.habit) == (scenario.CLAIM, "mps")


@dataclass(frozen=True)
class Bar:
    """Records the pods that held a GPU when it was seen to be withheld, and their IDs.

    No others may follow.
    """

    pods: frozenset[str] = frozenset()
    ids: frozenset[tuple[str, str]] = frozenset()


@dataclass(frozen=True)
class Repair:
    """Says which GPU the agent may repair, and the pool of the slot that it needs for that, if any."""

    gpu: int
    pool: str | None


@dataclass
class Intent:
    """Holds what the campaign has asked of the node, and the faults that are in force."""

    config: str = scenario.FIRST_CONFIG
    repair: Repair | None = None
    repairs_act: bool = False
    """Whether the config lets repair do more than a dry run."""
    for_vms: set[int] = field(default_factory=set)
    passed_through: set[int] = field(default_factory=set)
    """These GPUs have reached VFIO, and are still chosen for it."""
    steady: frozenset[tuple[str, str]] = frozenset()
    """These offers must stay, since the present fault is none of the GPUs'."""
    may_stay_tuned: set[int] = field(default_factory=set)
    """These GPUs had a power limit when the record of it was damaged."""
    layout: str = scenario.FIRST_LAYOUT
    tenants: dict[str, Tenant] = field(default_factory=dict)
    broken: set[int] = field(default_factory=set)
    """These GPUs have a fault that has not been repaired."""
    unreadable: set[int] = field(default_factory=set)
    """NVML cannot read these broken GPUs."""
    last_readable: dict[int, tuple[str, ...]] = field(default_factory=dict)
    """Each GPU had MIG devices of these profiles when the node last settled and NVML could read it."""
    miscomputing: set[int] = field(default_factory=set)
    excluded: set[int] = field(default_factory=set)
    paused: bool = False
    """Whether the device plugin is paused."""
    all_withheld: bool = False
    """The driver is released, or a stored file cannot be read."""
    bars: dict[int, Bar] = field(default_factory=dict)
    """These withheld GPUs have not been offered since the node last settled."""
    offered_before: set[tuple[str, str]] | None = None
    """While the API server is down, this has what was offered before. Otherwise it is None."""
    newer_files: dict[str, bytes] = field(default_factory=dict)
    flooded: bool = False
    path_hangs: bool = False
    unwritable: bool = False
    """Whether the state directory is full or read-only."""
    half_made: dict[int, set[str]] = field(default_factory=dict)
    """A change of layout is stuck on these GPUs. Each has the MIG devices that the change may leave alone."""
    killed: set[int] = field(default_factory=set)
    """A fault has killed the containers with these pids on purpose."""

    @property
    def config_file(self):
        return self.config + scenario.REPAIRING * self.repairs_act

    @property
    def faulty(self):
        return self.broken | self.miscomputing

    @property
    def withheld(self):
        """Return the GPUs that no new pod may get."""
        if self.all_withheld:
            return set(scenario.GPUS)
        paused = set(scenario.GPUS) - set(scenario.CONFIGS[self.config].dra) if self.paused else set()
        return self.faulty | self.excluded | paused

    def lift_bars(self):
        """Drop the bars of the GPUs that may be offered again."""
        self.bars = {index: self.bars[index] for index in self.withheld & self.bars.keys()}

    def give_back_held_ids(self, machine, allocated):
        """Let the pods that have outlasted the fault of a barred GPU have their IDs healthy again."""
        for index in self.bars.keys() - self.faulty:
            bar = self.bars[index]
            pods = bar.pods & {container.pod for container in machine.holders(index)}
            self.bars[index] = replace(bar, ids=bar.ids.union(*(allocated.get(pod, ()) for pod in pods)))
