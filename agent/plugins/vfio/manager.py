"""Runs a mover and a listing for each card, and publishes the list."""

from collections.abc import Iterator
from functools import partial

import anyio

from agent.plugin import Context, Finding, RetryLaterError, reconcile
from agent.plugin.gpus import read_selector
from agent.plugin.kubelet import is_served
from agent.plugin.model import ALL, DriverState, problems
from agent.plugin.vfio import VFIO_DEVICES, Passthrough, VfioMode, VfioSettings, is_chosen, vfio_terms
from agent.plugins.vfio.card import Card
from agent.plugins.vfio.listing import Listing
from agent.plugins.vfio.mover import Mover
from agent.plugins.vfio.offer import write_kata_specs

# A plugin that is killed leaves its socket, so no event tells of its end.
_RIVAL_SECONDS = 1
_SPEC_FIX = "Make room in the CDI directory, or mend its file system."


async def manage(context: Context[VfioSettings]) -> None:
    state, started = context.state, set[str]()
    listed: dict[str, Passthrough | None] = {}

    def publish(address: str, device: Passthrough | None) -> None:
        listed[address] = device
        if started - listed.keys():  # after a restart, no list or spec may lack a GPU that a pod has
            return
        devices = [each for key in sorted(listed) if (each := listed[key])]
        offered = {each.gpu.uuid: each for each in devices}
        try:
            write_kata_specs(context, devices)
        except OSError as error:
            if any(each.mode is VfioMode.KATA for each in devices):
                message = f"Kata's CDI spec cannot be written: {error.strerror or error}."
                raise RetryLaterError(problems.VFIO_FAILED.found(message, fix=_SPEC_FIX)) from None
            state.passthrough.set(offered)  # none of them needs a spec, and an old one can go later
            raise RetryLaterError from None
        state.passthrough.set(offered)

    def follow_cards() -> None:
        context.report(_unmatched(context), topic="selector")
        for address in {card.bus_id for card in context.inventory.cards} - started:
            started.add(address)
            card, report = Card(context, address), partial(context.report, topic=f"{address}/spec")
            tasks.start_soon(reconcile, Mover(card).step)
            tasks.start_soon(partial(reconcile, Listing(card, partial(publish, address)).step, report=report))

    _watch_rivals(context)  # before anything is offered
    try:
        async with anyio.create_task_group() as tasks:
            changed = [context.kubelet.device_plugins_changed]
            tasks.start_soon(partial(reconcile, partial(_watch_rivals, context), wake_on=changed))
            await reconcile(follow_cards)
    finally:
        if state.is_uninstalling.current:
            write_kata_specs(context, ())


def _watch_rivals(context: Context[VfioSettings]) -> float | None:
    files = context.kubelet.of_vfio_plugins()
    names = ", ".join(path.name for path in files if is_served(path))
    message = f"Another device plugin serves GPUs on VFIO ({names}). The agent takes over once it stops."
    context.report([problems.VFIO_TAKEN.found(message)] if names else [], topic="rivals")
    return _RIVAL_SECONDS if files else None


def _unmatched(context: Context[VfioSettings]) -> Iterator[Finding]:
    snapshot, requests = context.inventory, context.state.requests.current
    yield from read_selector(requests.annotations, VFIO_DEVICES, ())[1]
    # The setting is for many nodes, and may well name a model that this one lacks.
    if snapshot.state is DriverState.READY and VFIO_DEVICES not in requests.annotations:
        return
    gpus = snapshot.all_gpus
    for term in vfio_terms(context.state.settings.current, requests) if snapshot.cards else ():
        if term != ALL and not any(is_chosen([term], gpu) for gpu in gpus):
            yield problems.VFIO_NONE_CHOSEN.found(
                f"{term[:80]!r} is no GPU of this node, as far as is known."
            )
