"""Turns a request into a plan for the whole node, before anything is touched."""

from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass

from agent.plugin import Context, NvmlError
from agent.plugin.gpus import chosen_for_vms, dra_assignments
from agent.plugin.model import Layout, MigState, Wanted, steps_between
from agent.plugin.settings import UsageError
from agent.plugins.mig.configs import choose, configs_for
from agent.plugins.mig.planner import UnfitError, plan_layout
from agent.plugins.mig.settings import MigSettings
from agent.plugins.mig.stored import MigRequest


@dataclass(frozen=True, slots=True)
class GpuPlan:
    before: Layout
    after: Layout
    steps: tuple[str, ...]
    """The steps in words, for people."""
    untouched: tuple[str, ...]
    """The UUIDs of the MIG devices that keep serving."""
    is_partial: bool = False
    """It only turns MIG on. The instances are planned after that, once the GPU tells its profiles."""


@dataclass(frozen=True, slots=True)
class NodeLayout:
    states: list[MigState]
    unreadable: list[str]
    """One sentence for each GPU that is left out."""


async def read_node(context: Context[MigSettings]) -> NodeLayout:
    node = NodeLayout([], [])
    for gpu in context.inventory.gpus:
        try:
            node.states.append(await context.gpus.read_mig(gpu))
        except NvmlError as error:
            node.unreadable.append(f"GPU {gpu.index} cannot be read: {error}.")
    return node


async def reads_more_than(context: Context[MigSettings], node: NodeLayout) -> bool:
    """Say whether a GPU that was left out of this reading answers now."""
    read = {state.uuid for state in node.states}
    for gpu in (gpu for gpu in context.inventory.gpus if gpu.uuid not in read):
        with suppress(NvmlError):
            await context.gpus.read_mig(gpu)
            return True
    return False


def left_to_claims(context: Context[MigSettings]) -> set[str]:
    """Return the GPUs that DRA partitions on demand for claims, or soon will."""
    state = context.state
    wanted = dra_assignments(
        context.inventory.gpus, state.settings.current, state.requests.current.annotations
    )
    assignments = [*wanted.items(), *state.assignments.current.by_uuid.items()]
    return {
        uuid
        for uuid, each in assignments
        if each.mig_on_demand and state.schedulable.current.is_on_demand(each)
    }


def left_alone(context: Context[MigSettings]) -> set[str]:
    """Return the GPUs that MIG configs skip. With MIG on, a GPU could not go to VFIO, as after a reboot."""
    state = context.state
    for_vms = chosen_for_vms(context.inventory, state.settings.current, state.requests.current)
    whole = (gpu for gpu in context.inventory.gpus if gpu in for_vms and not gpu.mig_enabled)
    return left_to_claims(context) | {gpu.uuid for gpu in whole}


def plan_node(request: MigRequest, states: list[MigState], spared: Container[str] = ()) -> dict[str, GpuPlan]:
    """Return a plan for each GPU that must change, by UUID. Raises UsageError."""
    wanted, plans = _wanted(request, states), {}
    for state in states:
        if state.uuid in spared or state.uuid not in wanted:
            continue
        if state.hides_profiles and (wanted[state.uuid].counts or wanted[state.uuid].needs_profiles):
            words = (*map(str, steps_between(state, Layout(True))), f"create the instances of {request.name}")
            plans[state.uuid] = GpuPlan(state.layout, Layout(True), words, (), is_partial=True)
            continue
        try:
            target = plan_layout(state, wanted[state.uuid])
        except UnfitError as error:
            message = f"{request.name} does not fit GPU {state.index} ({state.name}): {error}."
            raise UsageError(message) from None
        if steps := steps_between(state, target):
            # A change of mode may reset the GPU, and then nothing on it is safe.
            resets, destroyed = any(not step.profile for step in steps), [step.compute for step in steps]
            untouched = tuple(c.uuid for c in state.computes if c.uuid and c not in destroyed and not resets)
            plans[state.uuid] = GpuPlan(state.layout, target, tuple(map(str, steps)), untouched)
    return plans


def named_by(request: MigRequest, states: list[MigState]) -> set[str]:
    """Return the GPUs whose layout the request decides, whether they must change or not."""
    return set(_wanted(request, states)) if states else set()


def _wanted(request: MigRequest, states: list[MigState]) -> dict[str, Wanted]:
    return choose(configs_for(request.text, states, request.name), request.name, states)
