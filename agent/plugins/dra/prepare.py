"""Preparing and unpreparing one claim. Either can be repeated, or cut short, at any point."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import anyio

from agent.kube.api import Json
from agent.kube.errors import ApiError
from agent.kubelet.dra import ClaimError, Prepared
from agent.model import problems
from agent.model.claims import Claim, Claims
from agent.model.findings import Finding, GpuApi, Severity
from agent.model.injection import Delivery
from agent.model.inventory import DriverState
from agent.model.mps import MpsState, devices_of
from agent.model.node import Subject
from agent.model.problems.dra import CLAIM_LEFTOVER, DRA_NEEDS_CDI
from agent.model.roles import DRA_DRIVER, Roles
from agent.plugin import Context, Offers, Snapshot
from agent.plugins.dra.allocation import clash, configured, has_results, read_claim, results_here
from agent.plugins.dra.catalog import Catalog
from agent.plugins.dra.cluster import Cluster
from agent.plugins.dra.devices import Device, reasons_against
from agent.plugins.dra.hardware import Hardware
from agent.plugins.dra.specs import Specs, names_for
from agent.settings.dra import DraSettings

# For each thing that is waited for. The kubelet gives up after 45 s, and asks again.
_PATIENCE_SECONDS = 12
_START_OVER = "Delete the pod, to have it scheduled anew"
_PASSING = (problems.BEING_CHECKED.code, problems.INJECTION_OUTDATED.code)


class Preparer:
    def __init__(
        self, context: Context[DraSettings], cluster: Cluster, catalog: Catalog, hardware: Hardware, node: str
    ) -> None:
        self._context = context
        self._state = context.state
        self._book = context.ledger.claims
        self._cluster = cluster
        self._catalog = catalog
        self._hardware = hardware
        self._specs = Specs(context)
        self._node = node

    async def prepare(self, subject: Subject) -> Sequence[Prepared]:
        """Raises ClaimError."""
        known = self._state.claims.current.by_uid.get(subject.uid or "")
        done = known if known and known.ready and known.boot == self._state.claims.current.boot else None
        try:
            document = await self._cluster.claim(subject)
        except ApiError as error:
            if done is None:
                raise ClaimError(f"the claim cannot be read: {error}") from None
            return await self._finish(done, None)
        if document is None:
            raise ClaimError("the claim is gone, or has been made anew")
        if not (results := results_here(document, self._node)):
            raise ClaimError(f"the claim has no device of {DRA_DRIVER} on {self._node}")
        if known and not has_results(known, results):
            await self.unprepare(subject)
        elif done:
            return await self._finish(done, None)
        elif self._specs.is_foreign(subject.uid or ""):  # its pods run as NVIDIA's driver has set them up
            await self._until(lambda: self._has_settled([result["device"] for result in results]))
            claim = read_claim(document, results, self._find)
            self._book.put(claim := replace(claim, boot=self._state.claims.current.boot))
            return names_for(claim)

        try:
            return await self._finish(await self._admit(document, results), document)
        except ClaimError:
            await self._roll_back(subject.uid or "")
            raise

    async def unprepare(self, subject: Subject) -> None:
        """It needs neither the API server nor the driver. What cannot be undone now is undone later."""
        self._specs.remove(subject.uid or "")
        claim = self._state.claims.current.by_uid.get(subject.uid or "")
        self._book.drop(subject.uid or "")
        if claim:
            self._hardware.released(claim)
            await self._undo(claim)
            self._context.log.info("Unprepared", claim=claim)

    async def is_stale(self, claim: Claim) -> bool:
        """Nobody will ever ask for it to be unprepared. Raises ApiError."""
        document = await self._cluster.claim(Subject(claim.namespace, claim.name, claim.uid))
        if (
            document
            and has_results(claim, results_here(document, self._node))
            and document["status"].get("reservedFor")
        ):
            return False
        return not await self._context.ledger.is_running(claim)

    async def _admit(self, document: Json, results: list[Json]) -> Claim:
        """Records the claim as prepared, if nothing speaks against that."""
        names = [result["device"] for result in results]
        await self._until(lambda: self._has_settled(names))
        gpus = {gpu.uuid: gpu for name in names if (gpu := self._catalog.gpu_named(name))}
        await self._hardware.tidy(set(gpus))
        for gpu in gpus.values():
            if self._catalog.is_on_demand(gpu.uuid):
                await self._catalog.learn(gpu)
        claim = read_claim(document, results, self._find)
        expected = claim.uid in self._state.claims.current.by_uid
        if not expected:
            self._book.put(claim)
        await self._clear_the_way(configured(claim, document))

        # From here to the record nothing is awaited, so no GPU can change hands in between.
        claim = configured(read_claim(document, results, self._find), document)
        self._check_offers(results, expected=expected)
        if reason := self._rival(claim):
            raise ClaimError(reason)
        self._book.put(claim := replace(claim, boot=self._state.claims.current.boot))
        return claim

    async def _roll_back(self, uid: str) -> None:
        """It is still allocated, and the kubelet will ask again. So it keeps its GPUs from changing hands."""
        claim = self._state.claims.current.by_uid.get(uid)
        if claim and not self._specs.exists(uid):  # with a spec, a pod may be running
            self._hardware.released(claim)
            bare = tuple(replace(device, time_slice=0, mps=None, daemon=None) for device in claim.devices)
            self._book.put(replace(claim, devices=bare, daemons={}, boot=None, ready=False))
            await self._undo(claim)
            self._catalog.doubt({device.gpu for device in bare})

    async def _undo(self, claim: Claim) -> None:
        await self._until(lambda: not self._has_stale_mps(devices_of(claim.daemons)))
        await self._hardware.tidy({device.gpu for device in claim.devices})

    async def _clear_the_way(self, claim: Claim) -> None:
        """Looks again at whatever is in the way, and waits for what is on its way out."""
        if any(self._is_changing(device.gpu) for device in claim.devices):
            async with self._context.driver.exclusive():  # a change that has begun goes first
                pass
        for other in self._state.claims.current.prepared:
            if other.uid != claim.uid and clash(claim, other):
                with suppress(ApiError):
                    if await self.is_stale(other):
                        await self.unprepare(Subject(other.namespace, other.name, other.uid))
        if self._rival(claim):
            await self._context.ledger.refresh(processes=False)
        uuids = {device.uuid for device in claim.devices if device.uuid and not device.admin}
        if not await self._until(lambda: not self._has_stale_mps(uuids)):
            raise ClaimError("an earlier MPS daemon is still waiting for its clients to end")

    async def _finish(self, claim: Claim, document: Json | None) -> Sequence[Prepared]:
        """Holds the claim against the hardware. `document` is None if it has been finished before."""
        await self._until(lambda: self._has_settled([device.name for device in claim.devices]))
        devices = [
            await self._hardware.provide(claim.uid, device, on_demand=self._catalog.is_on_demand(device.gpu))
            for device in claim.devices
        ]
        claim = replace(claim, devices=tuple(devices))
        if document:
            claim = configured(claim, document)
        if claim.daemons:
            self._book.put(claim)
            await self._await_daemons(claim)
        uuids = {device.uuid for device in devices}
        if not await self._until(lambda: uuids <= self._state.delivery.current.plan.devices.keys()):
            raise ClaimError(self._why_not() or "its devices are not in the injection plan yet")
        if document:  # an instance that is new may lack its device nodes
            self._check_offers(results_here(document, self._node), expected=True)
        self._specs.write(claim)
        self._book.put(replace(claim, ready=True))
        self._context.log.info("Prepared", claim=claim, devices=",".join(device.name for device in devices))
        return names_for(claim)

    async def _await_daemons(self, claim: Claim) -> None:
        mps = self._state.mps
        if not await self._until(lambda: claim.daemons.items() <= mps.current.up.items()):
            failure = next(filter(None, map(mps.current.failures.get, claim.daemons)), None)
            raise ClaimError(f"MPS cannot be set up: {failure or 'its daemon is still starting'}")

    def _find(self, name: str) -> Device:
        if (gpu := self._catalog.gpu_named(name)) and gpu.uuid not in self._catalog.offers:
            if self._catalog.role(gpu).resource == DRA_DRIVER or not self._state.roles.current.by_uuid:
                raise ClaimError(self._why_not() or f"GPU {gpu.index} is still being checked")
            raise ClaimError(f"GPU {gpu.index} belongs to the device plugin now. {_START_OVER}")
        if device := self._catalog.find(name):
            return device
        raise ClaimError(
            (None if gpu else self._why_not())
            or f"unknown device {name[:100]!r}: {self._node} has none of that name now. {_START_OVER}"
        )

    def _check_offers(self, results: list[Json], *, expected: bool) -> None:
        if refusal := next(
            (f for f in self._state.findings.current.all if f.code == DRA_NEEDS_CDI.code), None
        ):
            raise ClaimError(_told(refusal))
        for result in results:
            device = self._find(result["device"])
            tolerant = bool(result.get("adminAccess") or result.get("tolerations"))
            for finding in reasons_against(device, self._catalog.offers[device.gpu.uuid]):
                if _refuses(finding, tolerant=tolerant, expected=expected):
                    raise ClaimError(f"{device.name} is withheld: {_told(finding)}")

    def _rival(self, claim: Claim) -> str | None:
        for other in self._state.claims.current.prepared:
            if other.uid != claim.uid and (reason := clash(claim, other)):
                return reason
        owned = {device.gpu for device in claim.devices if not device.admin}
        for gpu in self._context.inventory.gpus:
            if gpu.uuid in owned and (rivals := self._context.ledger.rivals(gpu, GpuApi.DRA)):
                return f"GPU {gpu.index} is held through the device plugin, by {rivals[0]}"
        return None

    def _has_settled(self, names: list[str]) -> bool:
        """False for the moment after a start, or a new driver, in which nothing is known of these devices."""
        snapshot, offers = self._context.inventory, self._catalog.offers
        if snapshot.driver is None:
            return snapshot.state is not DriverState.STARTING
        gpus = [
            gpu
            for gpu in map(self._catalog.gpu_named, names)
            if gpu and self._catalog.role(gpu).resource == DRA_DRIVER
        ]
        return bool(self._state.roles.current.by_uuid) and all(
            gpu.uuid in offers and not any(finding.code in _PASSING for finding in offers[gpu.uuid].withheld)
            for gpu in gpus
        )

    def _is_changing(self, uuid: str) -> bool:
        offer = self._catalog.offers.get(uuid)
        offers = (offer, *offer.parts) if offer else ()
        return any(finding.code == problems.MIG_CHANGING.code for each in offers for finding in each.withheld)

    def _has_stale_mps(self, uuids: set[str]) -> bool:
        wanted = devices_of(name for claim in self._state.claims.current.prepared for name in claim.daemons)
        return self._context.inventory.driver is not None and bool(
            (uuids & self._state.mps.current.involved) - wanted
        )

    def _why_not(self) -> str | None:
        findings = self._state.findings.current.all
        return next(
            (
                _told(f)
                for f in findings
                if f.withholds and f.device is None and f.api is not GpuApi.DEVICE_PLUGIN
            ),
            None,
        )

    async def _until(self, condition: Callable[[], bool]) -> bool:
        if condition():
            return True
        kinds = (Snapshot, Roles, Offers, Delivery, MpsState, Claims)
        with self._context.bus.subscribe(*kinds) as changes, anyio.move_on_after(_PATIENCE_SECONDS):
            while not condition():
                await changes.wait()
        return condition()


def _refuses(finding: Finding, *, tolerant: bool, expected: bool) -> bool:
    """The claim is allocated already. So a reason to give the device to no new claim is not enough."""
    if finding.device is None or finding.code in (CLAIM_LEFTOVER.code, problems.DEVICE_NODE_MISSING.code):
        return True
    if finding.code == problems.MIG_CHANGING.code:  # the change waits for a claim that it knows of
        return not expected
    return finding.severity is Severity.ERROR and not tolerant


def _told(finding: Finding) -> str:
    return f"{finding.code}: {finding.message} {finding.fix}"
