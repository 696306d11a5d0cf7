"""One resource's answers to the kubelet. They come from the current state, and never wait on NVML."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager

import anyio

from agent.plugin import Context, until
from agent.plugin.gpus import Offer
from agent.plugin.injection import (
    TOOLKIT_STRATEGIES,
    Grant,
    Mount,
    VisibilityProfiles,
    make_grant,
)
from agent.plugin.kubelet import Listed, RefusedError
from agent.plugin.loops import Cell
from agent.plugin.model import (
    GpuApi,
    KubeletIds,
    Sharing,
    device_of,
    grant_for,
    memory_limits,
    mps,
    problems,
)
from agent.plugins.device_plugin.preference import Affinities, best_group, pick_shares, sound_first
from agent.plugins.device_plugin.settings import DevicePluginSettings

_MPS_SECONDS = 15
# A kubelet or runtime that hangs must not hold a list back for long.
_HOLDERS_SECONDS = 1


def other_plugin_serves(context: Context[DevicePluginSettings]) -> bool:
    return context.state.findings.current.first(problems.OTHER_PLUGIN_SERVES) is not None


def vfio_is_taken(context: Context[DevicePluginSettings]) -> bool:
    return context.state.findings.current.first(problems.VFIO_TAKEN) is not None


class Resource:
    """Lists, picks and allocates the devices of one resource, such as `nvidia.com/gpu`."""

    def __init__(self, context: Context[DevicePluginSettings], name: str) -> None:
        self.name = name
        self.streams = Cell(0)
        """How many ListAndWatch streams are open."""
        self.streams_opened = Cell(0)
        self._context = context
        self._indexed: tuple[Offer, ...] = ()
        self._by_id: dict[str, Offer] = {}
        self._listed_healthy: set[str] = set()
        self._affinities = Affinities((), {})
        self._profiles = VisibilityProfiles(context.host)

    @contextmanager
    def watch(self) -> Iterator[AsyncIterator[Sequence[Listed]]]:
        self.streams.set(self.streams.current + 1)
        self.streams_opened.set(self.streams_opened.current + 1)
        try:
            yield self._lists()
        finally:
            self.streams.set(self.streams.current - 1)

    async def prefer(self, available: Sequence[str], required: Sequence[str], size: int) -> Sequence[str]:
        names = KubeletIds(self._context.inventory.gpus)
        return names.theirs(await self._prefer(names.ours(available), names.ours(required), size))

    async def _prefer(self, available: Sequence[str], required: Sequence[str], size: int) -> Sequence[str]:
        await self._withhold_still_held(available)
        by_id = self._offers_by_id()
        required = [id_ for id_ in dict.fromkeys(required) if id_ in by_id]
        if any(offer.passthrough for offer in self._indexed):
            # Neighbours on the bus share a switch, and an ID is an address or grows with it.
            free = (id_ for id_ in by_id if id_ in available and not by_id[id_].withheld)
            sound_ones_first = sorted(free, key=lambda id_: bool(by_id[id_].degraded))
            return list(dict.fromkeys([*required, *sound_ones_first]))[:size]
        if not all(offer.replicas == 1 and offer.uuid == offer.gpu_uuid for offer in self._indexed):
            packed = self._context.settings.allocation_policy == "packed"
            return pick_shares(self._indexed, available, required, size, packed=packed)
        # The kubelet may not have heard yet that a device is withheld.
        available = [id_ for id_ in available if id_ in by_id and not by_id[id_].withheld]
        snapshot = self._context.inventory
        if self._affinities.links is not snapshot.links:
            self._affinities = Affinities(snapshot.gpus, snapshot.links)
        degraded = {offer.uuid for offer in self._indexed if offer.degraded}
        return best_group(self._affinities, *sound_first(available, required, degraded, size), size)

    async def allocate(self, ids: Sequence[str]) -> Grant:
        ids = KubeletIds(self._context.inventory.gpus).ours(ids)
        await self._withhold_still_held(ids)
        await self._context.ledger.wait_for_static_pods(ids)
        by_id = self._offers_by_id()
        if unknown := [id_ for id_ in ids if id_ not in by_id]:
            raise RefusedError(
                f"unknown device {unknown[0][:100]!r}: {self.name} has no such ID on this node. "
                "`gpu-agent status` lists its devices."
            )
        if not ids:
            raise RefusedError(f"the request for {self.name} names no device.")
        offers = [by_id[id_] for id_ in dict.fromkeys(ids)]
        uuids = list(dict.fromkeys(offer.uuid for offer in offers))
        self._check_sharing(offers, uuids)
        self._check_claims({offer.gpu_uuid for offer in offers})
        # The kubelet may not have heard yet. Or the ID was healthy for the sake of a pod that has just ended.
        if reason := next((offer.withheld[0] for offer in offers if offer.withheld), None):
            raise RefusedError(f"a device of {self.name} is not on offer ({reason.code}): {reason.message}")
        passed = [offer.passthrough for offer in offers if offer.passthrough]
        grant = grant_for(passed) if passed else await self._grant(offers, uuids, ids)
        self._context.ledger.note(self.name, frozenset(ids))
        await self._context.ledger.end_checks(uuids)
        self._context.log.info_soon("Allocated", resource=self.name, devices=",".join(ids))
        return grant

    async def _grant(self, offers: list[Offer], uuids: list[str], ids: Sequence[str]) -> Grant:
        if offers[0].sharing is Sharing.MPS:
            await self._join_mps(uuids[0], frozenset(ids))
        installed = self._context.state.installed.current
        settings = self._context.state.settings.current.injection
        limits = self._memory_limits(offers)
        grant = make_grant(installed, settings, uuids, limits_memory=bool(limits))
        grant.annotations |= memory_limits.as_annotation(limits)
        if installed.plan.finishing.graphics and not installed.strategies & TOOLKIT_STRATEGIES:
            grant.mounts += self._egl_profile([installed.plan.devices[uuid].minor for uuid in uuids])
        if offers[0].sharing is Sharing.MPS:
            memory = next(gpu.memory_bytes for gpu in self._context.inventory.gpus if gpu.uuid == uuids[0])
            share = mps.share(len(offers), offers[0].replicas, memory)
            mps.add_client(grant, uuids[0], mps.client_name(set(ids)), share)
        return grant

    async def _join_mps(self, uuid: str, ids: frozenset[str]) -> None:
        """Wait until the GPU's daemon is rid of the clients that have ended, and ready for this one."""
        ledger, state = self._context.ledger, self._context.state

        def ready_for() -> frozenset[str]:
            return state.mps.current.clients.get(uuid, frozenset())

        holders = await ledger.refresh(processes=False)
        staying = {mps.client_name(allocation.ids) for allocation in holders.allocations_on({uuid})}
        if holders.unknowns(uuid) or await until(lambda: ready_for() <= staying, _MPS_SECONDS):
            ledger.note(self.name, ids)
            await ledger.refresh(processes=False)
            if await until(lambda: mps.client_name(ids) in ready_for(), _MPS_SECONDS):
                return
        raise RefusedError(f"MPS is not ready: {state.mps.current.failures.get(uuid, 'its daemon is busy')}.")

    def _memory_limits(self, offers: list[Offer]) -> dict[str, int]:
        """Return the MiB to which the driver is to hold the container, by GPU."""
        state, limits = self._context.state, {}
        for gpu in (gpu for gpu in self._context.inventory.gpus if gpu.limits_memory):
            assignment = state.assignments.current.by_uuid.get(gpu.uuid)
            held = sum(offer.uuid == gpu.uuid for offer in offers)
            if not (held and assignment and assignment.divides_memory):
                continue
            if not memory_limits.why_not_enforced(gpu, state.installed.current, self.name):
                if not (mib := memory_limits.replicas_mib(assignment, held, gpu)):
                    raise RefusedError(
                        f"NVML does not tell the memory of GPU {gpu.index}, which is to be divided."
                    )
                limits[gpu.uuid] = mib
        return limits

    async def _withhold_still_held(self, ids: Sequence[str]) -> None:
        """Withhold devices whose pod was deleted by force and still runs. The kubelet would reuse them."""
        self._offers_by_id()
        if whole := {offer.ids[0] for offer in self._indexed if offer.replicas == 1}:
            await self._context.ledger.note_free(self.name, whole.intersection(ids))

    def _check_sharing(self, offers: list[Offer], uuids: list[str]) -> None:
        if len(offers) > 1 and any(offer.one_each for offer in offers):
            raise RefusedError(
                f"a container may have only 1 {self.name}, and this one asks for {len(offers)}: "
                "these GPUs are shared, and failRequestsGreaterThanOne is on."
            )
        if len(uuids) > 1 and any(offer.sharing is Sharing.MPS for offer in offers):
            raise RefusedError(
                f"no single GPU has {len(offers)} free replicas of {self.name}, "
                "and a container can be an MPS client of only one."
            )

    def _check_claims(self, uuids: set[str]) -> None:
        if held := self._context.ledger.held_through_other_api(uuids, GpuApi.DEVICE_PLUGIN):
            gpu, holder = held
            raise RefusedError(f"GPU {gpu.index} is held through a claim, by {holder}.")

    async def _lists(self) -> AsyncIterator[Sequence[Listed]]:
        seen, sent = None, None

        def has_news() -> bool:
            # Once another plugin serves the name, a list of ours would replace theirs.
            is_for_vms = any(offer.passthrough for offer in self._indexed)
            is_taken = other_plugin_serves(self._context) or (is_for_vms and vfio_is_taken(self._context))
            return self._context.offers is not seen and not is_taken

        while await until(has_news):
            # An ID stays healthy for a pod that has only just got it, and turns so for none that has ended.
            returning = self._context.offers.kept.get(self.name, frozenset()) - self._listed_healthy
            if returning or self._context.ledger.is_behind:
                with anyio.move_on_after(_HOLDERS_SECONDS):
                    await self._context.ledger.refresh(processes=False)
                if not has_news():
                    continue
            seen, devices = self._context.offers, self._listed()
            if devices != sent:
                sent = devices
                healthy = sum(device.healthy for device in devices)
                self._context.log.info("Offering", resource=self.name, healthy=healthy, total=len(devices))
                yield devices

    def _listed(self) -> list[Listed]:
        offers, by_id = self._context.offers, self._offers_by_id()
        kept, spare = offers.kept.get(self.name, frozenset()), offers.spare.get(self.name, ())
        listed = {
            id_: (id_ in kept or not offer.withheld, offer.numa_node)
            for id_, offer in by_id.items()
            if id_ not in spare
        }
        numa_of = {offer.uuid: offer.numa_node for offer in self._indexed}.get
        listed |= {id_: (True, numa_of(device_of(id_))) for id_ in sorted(kept - by_id.keys())}
        self._listed_healthy = {id_ for id_, (healthy, _) in listed.items() if healthy}
        ids = KubeletIds(self._context.inventory.gpus).theirs([*listed])
        return [Listed(id_, *facts) for id_, facts in zip(ids, listed.values(), strict=True)]

    def _offers_by_id(self) -> dict[str, Offer]:
        offers = self._context.offers.resources.get(self.name, ())
        if offers != self._indexed:
            self._indexed, self._by_id = offers, {id_: offer for offer in offers for id_ in offer.ids}
        return self._by_id

    def _egl_profile(self, minors: list[int]) -> list[Mount]:
        try:
            return [self._profiles.showing(minors)]
        except OSError as error:  # no reason to refuse a pod, which most likely only computes
            self._context.log.warning("EGL and Vulkan will list other pods' GPUs", reason=error)
            return []
