"""Prepares one claim. That can be repeated, or cut short, at any point."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from agent.plugin import Context, Finding, Severity, until
from agent.plugin.dra import ClaimError, ClaimReader, Prepared, is_abandoned
from agent.plugin.kube import ApiError, Json
from agent.plugin.model import DRA_DRIVER, Claim, GpuApi, Subject, client_name, problems
from agent.plugin.settings import DraSettings
from agent.plugins.dra.allocation import (
    clash,
    configured,
    has_same_devices,
    parse_claim,
    require_multi_user_support,
    results_here,
)
from agent.plugins.dra.catalog import DeviceCatalog
from agent.plugins.dra.devices import reasons_against
from agent.plugins.dra.specs import names_for
from agent.plugins.dra.unprepare import TIMEOUT_SECONDS, Unpreparer


class Preparer(Unpreparer):
    """Takes a claim from its allocation to a CDI spec, and back."""

    def __init__(self, context: Context[DraSettings], reader: ClaimReader, catalog: DeviceCatalog) -> None:
        super().__init__(context, catalog.hardware)
        self._reader = reader
        self._catalog = catalog

    async def prepare(self, subject: Subject) -> Sequence[Prepared]:
        """Fetch the claim, admit it, set up its devices, and write its CDI spec. Raises ClaimError."""
        uid, boot = subject.uid or "", self._state.claims.current.boot
        recorded = self._state.claims.current.by_uid.get(uid)
        prepared = recorded if recorded and recorded.ready and recorded.boot == boot else None
        try:
            document = await self._reader.claim(subject)
        except ApiError as error:
            if prepared:
                return await self._prepare_again(prepared)
            raise ClaimError(f"the claim cannot be read: {error}") from None
        if document is None:
            raise ClaimError("the claim is gone, or has been made anew")
        results = results_here(document, self._reader.node)
        if not results:
            raise ClaimError(f"the claim has no device of {DRA_DRIVER} on {self._reader.node}")

        if recorded and not has_same_devices(recorded, results):  # it has been allocated anew
            await self.unprepare(subject)
        elif prepared:
            return await self._prepare_again(prepared)
        elif self._specs.is_foreign(uid):  # its pods go on as NVIDIA's driver has set them up
            await self._wait_for_devices([result["device"] for result in results])
            claim = replace(parse_claim(document, results, self._catalog.require), boot=boot)
            self._store.put(claim)
            return names_for(claim, is_foreign=True)

        try:  # a new claim starts here
            claim = await self._admit(document, results)
            # The configs are applied again, since a new instance has had no UUID until now.
            claim = configured(await self._set_up_devices(claim), document)
            await self._wait_until_usable(claim)
            self._check_offers(results, was_recorded=True)  # a new instance may lack its device nodes
            return await self._write_spec(claim)
        except ClaimError:
            await self._roll_back(uid)
            raise

    async def is_stale(self, claim: Claim) -> bool:
        """Say whether nobody will ever ask for the claim to be unprepared. Raises ApiError."""
        document = await self._reader.claim(Subject(claim.namespace, claim.name, claim.uid))
        is_allocated = document and has_same_devices(claim, results_here(document, self._reader.node))
        return await is_abandoned(self._context, claim, document if is_allocated else None)

    async def _prepare_again(self, claim: Claim) -> Sequence[Prepared]:
        """Set up a prepared claim again, since its MIG instance or its MPS daemon may have gone."""
        await self._wait_for_devices([device.name for device in claim.devices])
        claim = await self._set_up_devices(claim)
        await self._wait_until_usable(claim)
        return await self._write_spec(claim)

    async def _admit(self, document: Json, results: list[Json]) -> Claim:
        """Record the claim as admitted, if its devices are free and sound."""
        names = [result["device"] for result in results]
        await self._wait_for_devices(names)
        gpus = {gpu.uuid: gpu for gpu in map(self._catalog.gpu_named, names) if gpu}
        await self._hardware.clean_up(set(gpus))
        for gpu in gpus.values():
            if self._catalog.is_on_demand(gpu.uuid):
                await self._catalog.learn(gpu)
        claim = parse_claim(document, results, self._catalog.require)
        was_recorded = claim.uid in self._state.claims.current.by_uid
        if not was_recorded:  # from now on, no MIG change or handover begins on its GPUs
            self._store.put(claim)
        await self._wait_until_free(configured(claim, document))

        # The devices are read again, since they may have changed during the wait.
        # From here to the record nothing is awaited, so no GPU can change hands in between.
        claim = configured(parse_claim(document, results, self._catalog.require), document)
        self._check_offers(results, was_recorded=was_recorded)
        require_multi_user_support(claim, self._state.inventory.current.gpus)
        if conflict := self._conflict(claim):
            raise ClaimError(conflict)
        claim = replace(claim, boot=self._state.claims.current.boot)
        self._store.put(claim)
        return claim

    async def _wait_for_devices(self, names: list[str]) -> None:
        """Wait out the first moments of an agent or a driver. After a timeout, the checks say why."""
        await until(lambda: self._catalog.has_settled(names), TIMEOUT_SECONDS)

    async def _wait_until_free(self, claim: Claim) -> None:
        """Wait for GPU changes and old MPS daemons to end, and unprepare stale claims on these devices."""
        gpus = {device.gpu for device in claim.devices}
        if not await until(lambda: gpus.isdisjoint(self._state.locked.current), 3 * TIMEOUT_SECONDS):
            raise ClaimError("a change to one of its GPUs is still under way")
        for other in self._state.claims.current.admitted:
            if other.uid != claim.uid and clash(claim, other):
                with suppress(ApiError):
                    is_stale = await self.is_stale(other)
                    # Meanwhile it may have been prepared anew, with other devices.
                    if is_stale and self._state.claims.current.by_uid.get(other.uid) == other:
                        await self.unprepare(Subject(other.namespace, other.name, other.uid))
        if self._conflict(claim):
            await self._context.ledger.refresh(processes=False)
        if not await self._wait_for_mps_to_end({each.uuid or "" for each in claim.devices if not each.admin}):
            raise ClaimError("an earlier MPS daemon is still waiting for its clients to end")

    def _check_offers(self, results: list[Json], *, was_recorded: bool) -> None:
        if refusal := self._state.findings.current.first(problems.DRA_NEEDS_CDI):
            raise ClaimError(refusal.in_words)
        for result in results:
            device = self._catalog.require(result["device"])
            is_tolerant = bool(result.get("adminAccess") or result.get("tolerations"))
            for finding in reasons_against(device, self._catalog.offers[device.gpu.uuid]):
                if _refuses(finding, is_tolerant=is_tolerant, was_recorded=was_recorded):
                    raise ClaimError(f"{device.name} is withheld: {finding.in_words}")

    def _conflict(self, claim: Claim) -> str | None:
        """Return who else has one of the claim's devices, if anybody does."""
        for other in self._state.claims.current.admitted:
            if other.uid != claim.uid and (reason := clash(claim, other)):
                return reason
        owned = {device.gpu for device in claim.devices if not device.admin}
        if held := self._context.ledger.held_through_other_api(owned, GpuApi.DRA):
            gpu, holder = held
            return f"GPU {gpu.index} is held through the device plugin, by {holder}"
        return None

    async def _set_up_devices(self, claim: Claim) -> Claim:
        devices = [
            await self._hardware.set_up(claim.uid, device, on_demand=self._catalog.is_on_demand(device.gpu))
            for device in claim.devices
        ]
        return replace(claim, devices=tuple(devices))

    async def _wait_until_usable(self, claim: Claim) -> None:
        """Wait for the claim's MPS daemons, and for the injection plan to have its devices."""
        mps, installed = self._state.mps, self._state.installed

        def is_client() -> bool:
            ready_for = (mps.current.clients.get(name, ()) for name in claim.daemons)
            is_up = claim.daemons.items() <= mps.current.up.items()
            return is_up and all(client_name([claim.uid]) in clients for clients in ready_for)

        if claim.daemons:
            self._store.put(claim)
            if not await until(is_client, TIMEOUT_SECONDS):
                failure = next(filter(None, map(mps.current.failures.get, claim.daemons)), None)
                raise ClaimError(f"MPS cannot be set up: {failure or 'its daemon is still starting'}")
        uuids = {device.uuid for device in claim.devices if not device.iommu}
        if not await until(lambda: uuids <= installed.current.plan.devices.keys(), TIMEOUT_SECONDS):
            raise ClaimError(self._catalog.why_none() or "its devices are not in the injection plan yet")

    async def _write_spec(self, claim: Claim) -> Sequence[Prepared]:
        self._specs.write(claim)
        self._store.put(replace(claim, ready=True))
        await self._store.written(claim.uid)
        await self._context.ledger.end_checks({device.uuid or device.gpu for device in claim.devices})
        self._context.log.info_soon(
            "Prepared", claim=claim, devices=",".join(each.name for each in claim.devices)
        )
        return names_for(claim)

    async def _roll_back(self, uid: str) -> None:
        """Undo a failed attempt. The claim is still allocated, so it goes on holding its GPUs."""
        claim = self._state.claims.current.by_uid.get(uid)
        if claim and not self._specs.exists(uid):  # with a spec, a pod may be running
            self._hardware.released(claim)
            bare = tuple(replace(device, time_slice=0, mps=None, daemon=None) for device in claim.devices)
            self._store.put(replace(claim, devices=bare, daemons={}, boot=None, ready=False))
            await self._undo(claim)
            self._catalog.invalidate({device.gpu for device in bare})


def _refuses(finding: Finding, *, is_tolerant: bool, was_recorded: bool) -> bool:
    """Say whether the finding fails a claim that is allocated already. Most only keep new claims away."""
    always = (
        problems.CLAIM_LEFTOVER.code,
        problems.CHANGE_NOT_UNDONE.code,
        problems.DEVICE_NODE_MISSING.code,
    )
    if finding.device is None or finding.code in always:
        return True
    if finding.code == problems.MIG_CHANGING.code:  # a MIG change waits only for claims that were recorded
        return not was_recorded
    return finding.severity is Severity.ERROR and not is_tolerant
