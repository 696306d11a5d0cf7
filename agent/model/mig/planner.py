"""Finds the layout that gives what is wanted in the fewest steps, or says why none can.

A GPU has at most eight slices, so every arrangement is tried. Sparing devices that are held comes even
before the number of steps: such a plan can go ahead at once.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import combinations

from agent.model.mig.layout import Instance, Layout, MigState, Profile, Wanted
from agent.model.mig.steps import steps_between
from agent.model.text import nearest

Slices = tuple[int, ...]


class UnfitError(Exception):
    """The text says why, and what would do."""


def plan_layout(state: MigState, wanted: Wanted) -> Layout:
    if not wanted.counts:
        return Layout(wanted.enabled)
    demands = _demands(state, wanted)
    if state.layout.counts() == dict(wanted.counts) and all(each.computes for each in state.layout.instances):
        return state.layout

    def cost(layout: Layout) -> tuple[int, int]:
        steps = steps_between(state, layout)
        return sum(bool(step.compute and step.compute.held) for step in steps), len(steps)

    best = min(_layouts(demands), key=cost, default=None)
    if best is None:
        raise UnfitError(_why_not(state, demands))
    return best


def _demands(state: MigState, wanted: Wanted) -> tuple[tuple[Profile, Slices], ...]:
    """For each profile, largest first, the compute instances that its GPU instances must hold."""
    if not state.profiles:
        raise UnfitError("this driver tells its profiles only while MIG is on, so apply all-enabled first")
    computes: dict[Profile, list[int]] = defaultdict(list)
    for kind, count in wanted.counts:
        profile, names = state.profile(kind.profile), [profile.name for profile in state.profiles]
        if profile is None:
            guess = nearest(kind.profile, names, cutoff=0.75)
            raise UnfitError(
                f"it has no profile {kind.profile}{f' ({guess}?)' * bool(guess)}, only {', '.join(names)}"
            )
        if not profile.takes(kind.slices):
            sizes = ", ".join(f"{n}c" for n in range(1, profile.slices + 1) if profile.takes(n))
            raise UnfitError(f"{profile.name} has no {kind.slices}c compute instance, only {sizes}")
        most = profile.most * (profile.slices // kind.slices)
        if count > most:
            raise UnfitError(f"it holds at most {most} x {kind}, not {count}")
        computes[profile] += [kind.slices] * count
    ordered = sorted(computes, key=lambda profile: (-profile.size, profile.name))
    return tuple((profile, tuple(sorted(computes[profile], reverse=True))) for profile in ordered)


@lru_cache(maxsize=32)
def _layouts(demands: tuple[tuple[Profile, Slices], ...]) -> tuple[Layout, ...]:
    """Every layout that meets the demands. A node's GPUs mostly share them."""

    def extend(
        rest: Sequence[tuple[Profile, Slices]], used: int, media: int
    ) -> Iterator[tuple[Instance, ...]]:
        if not rest:
            yield ()
            return
        profile, computes = rest[0]
        # The media engines go to one instance only, whatever its size.
        for count in range(
            1, min(profile.most, len(computes), 1 - media if "+me" in profile.name else 8) + 1
        ):
            for starts in (
                combinations(profile.starts, count) if _packings(computes, count, profile.slices) else ()
            ):
                if (taken := _occupy(used, starts, profile.size)) is not None:
                    for others in extend(rest[1:], taken, media + ("+me" in profile.name)):
                        for bins in _packings(computes, count, profile.slices):
                            yield (*map(Instance, starts, [profile.name] * count, bins), *others)

    return tuple(Layout(True, tuple(sorted(instances))) for instances in extend(demands, 0, 0))


def _occupy(used: int, starts: Sequence[int], size: int) -> int | None:
    """Slices are bits. None on an overlap."""
    for start in starts:
        bits = ((1 << size) - 1) << start
        if used & bits:
            return None
        used |= bits
    return used


@lru_cache(maxsize=256)
def _packings(computes: Slices, count: int, room: int) -> tuple[tuple[Slices, ...], ...]:
    """Every way to put the compute instances into `count` GPU instances, leaving none empty."""
    if count == 0 or not computes:
        return ((),) if count == 0 and not computes else ()
    firsts = {first for n in range(1, room + 1) for first in combinations(computes, n) if sum(first) <= room}
    return tuple(
        (tuple(sorted(first)), *rest)
        for first in sorted(firsts, reverse=True)
        for rest in _packings(tuple((Counter(computes) - Counter(first)).elements()), count - 1, room)
    )


def _why_not(state: MigState, demands: tuple[tuple[Profile, Slices], ...]) -> str:
    needed = {}
    for profile, computes in demands:
        counts = (n for n in range(1, profile.most + 1) if _packings(computes, n, profile.slices))
        if (least := next(counts, None)) is None:
            return f"the compute instances of {profile.name} need more than its {profile.most} GPU instances"
        needed[profile] = least
    for what, use, there in (
        ("memory", sum(p.size * n for p, n in needed.items()), state.memory_slices),
        ("compute", sum(p.slices * n for p, n in needed.items()), max(p.slices for p in state.profiles)),
    ):
        if use > there:
            return f"that takes {use} {what} slices, and it has {there}"
    if sum(n for profile, n in needed.items() if "+me" in profile.name) > 1:
        return "only one instance can have the media engines"
    places = (f"{p.name} takes {p.size} from slice {' or '.join(map(str, p.starts))}" for p in needed)
    return f"the instances cannot be placed without overlap: {'; '.join(places)}"
