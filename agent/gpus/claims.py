"""The checkpoint of claims: a file for each, so that damage and the cost of a write stay with one."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from math import inf
from time import monotonic

from agent.core.reconcile import Cell
from agent.gpus.stored import StoredClaim
from agent.host.store import FileFormat, Report, Store
from agent.host.tree import Host
from agent.host.writer import HostWriter
from agent.model.assignments import DRA_DRIVER
from agent.model.claims import Claim, Claimed, Claims, named_devices, split_name
from agent.model.findings import Finding
from agent.model.holders import Allocation
from agent.model.inventory import Snapshot
from agent.model.node import Subject
from agent.model.paths import BOOT_ID, STATE_DIR, under
from agent.model.vfio import dra_names

_DIRECTORY = under(STATE_DIR, "claims")
_ECHO_SECONDS = 30


class ClaimStore:
    """Keeps `state.claims` and its files. A claim that cannot be written still counts."""

    def __init__(self, host: Host, cell: Cell[Claims], report: Report | None) -> None:
        self._host = host
        self._cell = cell
        self._report = report
        loaded = [self._store(name.removesuffix(".json")).load() for name in host.names(_DIRECTORY, "*.json")]
        self._damaged = None in loaded
        self._dropped: dict[str, float] = {}
        cell.set(Claims({claim.uid: claim.restore() for claim in loaded if claim}, host.text(BOOT_ID)))

    @property
    def has_gaps(self) -> bool:
        """Say whether a claim's file was damaged, and the API server has not yet listed the claims."""
        return self._damaged and not self._cell.current.complete

    def put(self, claim: Claim) -> None:
        claims = self._cell.current
        if claims.by_uid.get(claim.uid) != claim:
            self._store(claim.uid).save(StoredClaim.of(claim))
            self._cell.set(replace(claims, by_uid={**claims.by_uid, claim.uid: claim}))

    def drop(self, uid: str) -> None:
        self._dropped = {key: self._dropped[key] for key in filter(self.has_just_ended, self._dropped)}
        self._dropped[uid] = monotonic()
        claims = self._cell.current
        if uid in claims.by_uid:
            self._store(uid).remove()
            self._cell.set(replace(claims, by_uid={key: c for key, c in claims.by_uid.items() if key != uid}))

    async def written(self, uid: str) -> None:
        """Wait until the claim's file shows the last `put` or `drop`."""
        await self._store(uid).written()

    def has_just_ended(self, uid: str) -> bool:
        """Say whether the claim was unprepared so recently that the API server may still list its pod."""
        return monotonic() - self._dropped.get(uid, -inf) < _ECHO_SECONDS

    def confirm(self) -> None:
        """Note that the API server knows of no claim that is missing here."""
        self._cell.set(replace(self._cell.current, complete=True))

    def remove_directory(self) -> None:
        """Leave no sign that this node has had claims. Files that were set aside stay."""
        with suppress(OSError):
            HostWriter(self._host).remove_directory(_DIRECTORY)

    def _store(self, uid: str) -> Store[StoredClaim]:
        # Findings are kept by topic, and claims come and go. The last write speaks for the directory.
        def report(topic: str, findings: list[Finding]) -> None:
            if self._report:
                self._report("store/claims" if topic.endswith("/write") else topic, findings)

        file = FileFormat(f"{_DIRECTORY}/{uid}.json", StoredClaim, durable=False)
        return Store(self._host, file, self._report and report)


def claim_allocations(
    claims: Mapping[str, Claim], listed: list[Allocation], snapshot: Snapshot
) -> Iterator[Allocation]:
    """Return what claims hold. The kubelet's list adds later pods, and claims of another driver."""
    uuids = {name: device.uuid for name, _, device in named_devices(snapshot.gpus)}
    uuids |= {dra_names(snapshot.addresses)[card.bus_id]: gpu.uuid for gpu, card in snapshot.on_vfio}
    present, present_on_vfio = set(uuids.values()), {gpu.uuid for gpu, _ in snapshot.on_vfio}

    def held_for(device: Claimed) -> str:
        """Return the device's UUID, or its GPU's while the instance does not exist."""
        return device.uuid if device.uuid in present else device.gpu

    def is_held(device: Claimed) -> bool:
        # After a reboot, a virtual machine's claim waits for its GPU to be on VFIO again.
        return not device.admin and (device.iommu is None or device.gpu in present_on_vfio)

    recorded = {Subject(claim.namespace, claim.name): claim for claim in claims.values()}
    seen = set()
    for allocation in listed:
        claim = recorded.get(allocation.claim) if allocation.claim else None
        known = {device.name: device for device in claim.devices} if claim else {}
        ids = set[str | None]()
        for name in allocation.ids:
            if name not in known:
                ids.add(uuids.get(name) or uuids.get(split_name(name)[0]))
            elif is_held(known[name]):
                ids.add(held_for(known[name]))
        seen.add(allocation.claim)
        if held := frozenset(filter(None, ids)):
            named = (pod for pod in (claim.pods if claim else ()) if replace(pod, uid=None) == allocation.pod)
            yield replace(allocation, ids=held, pod=next(named, allocation.pod))
    for key, claim in recorded.items():
        held = frozenset(held_for(device) for device in claim.devices if is_held(device))
        if held and key not in seen:
            yield from (Allocation(DRA_DRIVER, held, pod, claim=key) for pod in claim.pods or [None])
