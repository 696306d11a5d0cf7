"""Finds out who holds each GPU. No single source knows, so the answer is the union of them all."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from math import inf

import anyio

from agent.core.reconcile import next_round, reconcile, until, untracked
from agent.gpus.claims import ClaimStore, claim_allocations
from agent.gpus.sources import PodStates, Sources, is_ours, is_static, uid_of
from agent.gpus.stored import ALLOCATIONS, StoredAllocation
from agent.host.store import Store
from agent.host.tree import Host
from agent.host.watch import DirectoryWatch
from agent.kubelet import checkpoint
from agent.kubelet.cri import Sandbox
from agent.model.assignments import DRA_DRIVER, api_of
from agent.model.claims import Claim
from agent.model.devices import Gpu
from agent.model.findings import GpuApi
from agent.model.holders import Allocation, Holders, Unreadable, adopted, with_companions, with_uuids
from agent.model.node import Subject
from agent.nvml.access import Nvml
from agent.state.shared import State

# By then the kubelet has written an allocation down, and made its pod's directory.
_RECENT_SECONDS = 10
_REFRESH_SECONDS = 10
# An ID that is healthy only for its holder's sake must not stay so for long after that pod.
_KEPT_SECONDS = 1
_SETTLE_SECONDS = 0.2
# A child that is stuck in the kernel must not hold up a pod for ever.
_CHECK_EXIT_SECONDS = 10
# The default grace period, and a little more. The kubelet admits no other pod meanwhile.
_STATIC_POD_SECONDS = 35


class HolderTracker:
    """Keeps `state.holders` current, and refreshes it on request."""

    def __init__(self, state: State, host: Host, nvml: Nvml, *, read_only: bool = False) -> None:
        self.is_behind = False
        """Whether an Allocate call has been answered that `state.holders` does not show yet."""
        self._state = state
        self._sources = Sources(state, host, nvml)
        self._nvml = nvml
        self._turn = anyio.Lock()
        self._recent: dict[Allocation, float] = {}
        # A force-deleted pod leaves the checkpoint while it still runs. So entries are remembered, with the
        # time when they were first read, and those that have left it are stored.
        report = None if read_only else state.findings.report
        self._store = Store(host, ALLOCATIONS, report)
        self._remembered = {stored.restore(): -inf for stored in self._store.load() or ()}
        self._live: set[Allocation] = set()
        self._pods = PodStates(self._sources)
        self._forgotten: set[Allocation] = set()
        self.claims = ClaimStore(host, state.claims, report)

    def note(self, resource: str, ids: frozenset[str]) -> None:
        """Count an Allocate call that is being answered, before the kubelet has recorded it."""
        now = anyio.current_time()
        while self._recent and now - next(iter(self._recent.values())) > _RECENT_SECONDS:
            del self._recent[next(iter(self._recent))]
        self._recent.pop(allocation := Allocation(resource, ids), None)
        self._recent[allocation] = now
        self.is_behind = True

    async def end_checks(self, uuids: Collection[str]) -> None:
        """End the CUDA checks in these devices' memory. Count their new holder first, so none starts."""
        if not self._nvml.workers.cuda_pids():
            return
        gpus = self._state.inventory.current.gpus
        given = ((gpu, device) for gpu in gpus for device in gpu.devices if device.uuid in uuids)
        shared = {uuid for gpu, device in given for uuid in gpu.overlapping(device)}
        await self._nvml.workers.end_cuda_checks(shared, _CHECK_EXIT_SECONDS)

    def held_through_other_api(self, gpus: Collection[str], api: GpuApi) -> tuple[Gpu, Allocation] | None:
        """Return one of these GPUs that is held through the other API, and by whom. No source is asked."""
        allocations = [*self._state.holders.current.allocations]
        if api is GpuApi.DRA:
            allocations += self._recent_allocations()
        elif self._state.claims.current.by_uid:
            allocations += self._of_claims([], {})
        for other in sorted((each for each in allocations if api_of(each.resource) is not api), key=str):
            held = other.devices
            for gpu in self._state.inventory.current.all_gpus:
                if gpu.uuid in gpus and any(device.uuid in held for device in gpu.devices):
                    return gpu, other
        return None

    async def note_free(self, resource: str, ids: Collection[str]) -> None:
        """Note that the kubelet regards these IDs as free, and withhold those that a running pod has."""
        held = [
            allocation
            for allocation in self._live
            if allocation.resource == resource and not allocation.ids.isdisjoint(ids)
        ]
        if not held:  # as nearly always
            return
        # The last refresh may be seconds old, and most such pods have simply ended since.
        sandboxes = await self._sources.sandboxes([])
        if sandboxes:  # a pod that is being admitted has none, and may reuse its init container's devices
            running = {
                allocation
                for allocation in held
                if (box := sandboxes.get(uid_of(allocation))) and box.running
            }
        else:
            left = set(held).difference(self._with_uuids(await self._sources.checkpointed([])))
            running = {allocation for allocation in left if self._pods.is_live(allocation, recorded=False)}
        if running - self._forgotten:
            self._forgotten |= running
            self._state.holders.set(replace(self._state.holders.current, forgotten=self._forgotten_ids()))

    async def wait_for_static_pods(self, ids: Collection[str]) -> None:
        """Wait for static pods that the kubelet has given up to let go of these IDs.

        An edit of a manifest makes a new pod at once, and nothing would replace that if it were refused.
        """

        def is_held() -> bool:
            still_held = self._state.holders.current.forgotten.intersection(ids)
            return any(is_static(uid_of(each)) and each.ids & still_held for each in self._forgotten)

        if self._forgotten:
            await until(lambda: not is_held(), _STATIC_POD_SECONDS)

    async def is_running(self, claim: Claim) -> bool:
        """Say whether a pod may still use the claim. The API server forgets a force-deleted pod too early."""
        unreadable: list[Unreadable] = []
        listed = await self._sources.pod_resources(unreadable)
        sandboxes = await self._sources.sandboxes(unreadable)
        return (
            bool(unreadable)
            or any(allocation.claim == Subject(claim.namespace, claim.name) for allocation in listed)
            or bool(_running_pods(claim, sandboxes))
        )

    async def running_pods(self, claim: Claim) -> list[Subject]:
        """Return the claim's pods that the runtime says are still running."""
        return _running_pods(claim, await self._sources.sandboxes([]))

    async def pods_besides(self, uids: Collection[str]) -> list[str]:
        """Describe the other pods that may still run here, with GPUs or not. Static pods are left out."""
        # A pod that is starting has its GPUs before it has a sandbox. A claim can outlast its pod.
        held = (await self.refresh(processes=False)).allocations
        pods = [each.pod for each in held if not each.claim or self._pods.is_live(each, recorded=False)]
        unreadable: list[Unreadable] = []
        pods += [box.pod for box in (await self._sources.sandboxes(unreadable)).values() if box.running]
        by_uid = {pod.uid: pod for pod in pods if pod and pod.uid}
        names = [
            f"{pod.namespace}/{pod.name}" if pod.name else uid
            for uid, pod in by_uid.items()
            if not (uid in uids or is_static(uid))
        ]
        if unreadable or self._sources.runtime_has_yet_to_answer():
            names.append("any pod, since the container runtime does not answer")
        return names

    async def run(self) -> None:
        state = self._state
        seen_checkpoint, seen_claims, due = None, state.claims.current, 0.0

        async def step() -> float | None:
            nonlocal seen_checkpoint, seen_claims, due
            if state.claims.current != seen_claims:
                await anyio.sleep(_SETTLE_SECONDS)  # until the kubelet has had its answer
                due = 0
            entry, seen_claims = self._sources.checkpoint_entry(), state.claims.current
            has_gpus = state.inventory.current.all_gpus
            if has_gpus and (entry != seen_checkpoint or anyio.current_time() >= due):
                seen_checkpoint, due = entry, anyio.current_time() + next_round(_REFRESH_SECONDS)
                with state.watchdog.step("asking who holds the GPUs"):
                    await self.refresh()
                await anyio.sleep(_SETTLE_SECONDS)
            elif self._forgotten or state.offers.current.kept:
                await self.refresh(processes=False)
            if state.offers.current.kept or state.holders.current.forgotten:
                return _KEPT_SECONDS
            return max(0, due - anyio.current_time()) if has_gpus else None

        with DirectoryWatch(self._sources.checkpoint_directory, suffix=checkpoint.FILE_NAME) as changed:
            await reconcile(step, wake_on=[changed])

    async def refresh(self, *, processes: bool = True) -> Holders:
        """Ask every source now. Without `processes`, NVML is not asked and its last answer stands."""
        with untracked():  # the caller depends on the answer, and not on all that it is made from
            return await self._refresh(processes=processes)

    async def _refresh(self, *, processes: bool) -> Holders:
        unasked: list[Unreadable] = []
        running = await self._sources.processes(unasked) if processes else None
        async with self._turn:
            unreadable: list[Unreadable] = []
            listed = self._with_uuids(await self._sources.pod_resources(unreadable))
            recorded = await self._sources.checkpointed(unreadable)
            claimed = [allocation for allocation in listed if allocation.resource == DRA_DRIVER]
            sandboxes = (
                await self._sources.sandboxes([])  # without them, a pod holds as long as its directory lasts
                if recorded or self._remembered or claimed or self._state.claims.current.by_uid
                else {}
            )
            self._pods.update(listed, sandboxes, recorded)
            self._follow(recorded)
            active = [
                allocation
                for allocation in listed
                if is_ours(allocation) and not self._pods.has_ended(allocation)
            ]
            allocations = _merged(active, [_named(allocation, sandboxes) for allocation in self._live])
            known = {Allocation(allocation.resource, allocation.ids) for allocation in allocations}
            snapshot = self._state.inventory.current
            passed = {each.resource for each in self._state.passthrough.current.values()}
            recent = (each for each in self._recent_allocations() if each not in known)
            allocations += [replace(each, has_vfio=each.resource in passed) for each in recent]
            allocations = [adopted(allocation, snapshot.gpus, snapshot.on_vfio) for allocation in allocations]
            allocations += self._of_claims(claimed, sandboxes)
            if self.claims.has_gaps and self._state.settings.current.serving(GpuApi.DRA):
                why = "a claim's record is damaged, and the API server has not been asked yet"
                unreadable.append(Unreadable(why))

            before = self._state.holders.current
            if running is None:
                running, unasked = list(before.processes), [each for each in before.unreadable if each.gpu]
            gpus = self._state.inventory.current.gpus
            ours = sorted((with_companions(allocation, gpus) for allocation in allocations), key=repr)
            holders = Holders(tuple(ours), tuple(running), (*unreadable, *unasked), self._forgotten_ids())
            self.is_behind = False
            self._state.holders.set(holders)
            return holders

    def _with_uuids(self, allocations: Iterable[Allocation]) -> list[Allocation]:
        return [with_uuids(each, self._state.inventory.current.gpus) for each in allocations]

    def _forgotten_ids(self) -> frozenset[str]:
        on_vfio = self._state.inventory.current.on_vfio
        return frozenset(id_ for each in self._forgotten for id_ in adopted(each, (), on_vfio).ids)

    def _recent_allocations(self) -> list[Allocation]:
        since = anyio.current_time() - _RECENT_SECONDS
        return [allocation for allocation, when in self._recent.items() if when > since]

    def _of_claims(self, listed: list[Allocation], sandboxes: dict[str, Sandbox]) -> list[Allocation]:
        claims = self._state.claims.current.by_uid
        if not self._state.settings.current.serving(GpuApi.DRA):  # nobody is there to hear that one has ended
            claims = {
                uid: claim
                for uid, claim in claims.items()
                if any(
                    self._pods.is_live(Allocation("", frozenset(), pod), recorded=False) for pod in claim.pods
                )
            }
        pods = {replace(box.pod, uid=None): box.pod for box in sandboxes.values() if box.running}
        allocations = claim_allocations(claims, listed, self._state.inventory.current)
        return [
            replace(allocation, pod=pods.get(allocation.pod, allocation.pod))
            if allocation.pod
            else allocation
            for allocation in allocations
        ]

    def _follow(self, recorded: set[Allocation]) -> None:
        """Work out which of the checkpoint's entries, past and present, have a pod."""
        now = anyio.current_time()
        entries = dict.fromkeys(recorded, now) | self._remembered
        live = {
            allocation
            for allocation in entries
            if self._pods.is_live(allocation, recorded=allocation in recorded)
        }
        # Entries keep the kubelet's IDs, since they may be read before the GPUs are known.
        before, self._live = self._live, set(self._with_uuids(live))
        # Only a new pod accounts for an Allocate call. An older one with the same IDs is on its way out.
        for allocation in self._live - before:
            self._recent.pop(Allocation(allocation.resource, allocation.ids), None)
        self._forgotten &= self._live
        # The kubelet writes an entry before its pod shows anywhere else.
        self._remembered = {
            allocation: first
            for allocation, first in entries.items()
            if allocation in live or now - first < _RECENT_SECONDS
        }
        if live - recorded or self._store.has_content:  # most nodes never need the file
            self._store.save(frozenset(map(StoredAllocation.of, live - recorded)))


def _named(allocation: Allocation, sandboxes: dict[str, Sandbox]) -> Allocation:
    sandbox = sandboxes.get(uid_of(allocation))
    return replace(allocation, pod=sandbox.pod) if sandbox else allocation


def _merged(listed: list[Allocation], recorded: list[Allocation]) -> list[Allocation]:
    """Join the allocations that both sources know. One has the pod's name, and the other its UID."""
    by_content = {
        (allocation.resource, allocation.ids, allocation.container): allocation for allocation in listed
    }
    merged = []
    for allocation in recorded:
        key = (allocation.resource, allocation.ids, allocation.container)
        twin = by_content.get(key)
        if twin and twin.pod and allocation.pod and allocation.pod.name in ("", twin.pod.name):
            del by_content[key]
            allocation = replace(allocation, pod=replace(twin.pod, uid=allocation.pod.uid))
        merged.append(allocation)
    return [*merged, *by_content.values()]


def _running_pods(claim: Claim, sandboxes: Mapping[str, Sandbox]) -> list[Subject]:
    return [pod for pod in claim.pods if (sandbox := sandboxes.get(pod.uid or "")) and sandbox.running]
