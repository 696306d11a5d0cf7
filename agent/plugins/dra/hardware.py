"""Sets a GPU up for a claim, and undoes what no claim needs any more."""

from dataclasses import dataclass, replace

from agent.plugin import (
    Change,
    ChangeError,
    Context,
    Finding,
    Gpu,
    GpuControl,
    NvmlError,
    RetryLaterError,
    reconcile,
)
from agent.plugin.dra import ClaimError
from agent.plugin.gpus import JournalEntry, NothingChangedError, Reservation
from agent.plugin.host import ProgramError
from agent.plugin.loops import Backoff
from agent.plugin.model import (
    Claim,
    Claimed,
    Instance,
    Layout,
    Place,
    SliceCount,
    SliceIndex,
    named_devices,
    parse_kind,
    place_of,
    problems,
    split_name,
)
from agent.plugin.settings import DraSettings

# An instance belongs to one claim, whose UID is its owner. The mode and the time slice are shared.
_ALL_CLAIMS = "claims"


@dataclass(frozen=True)
class MigMode(Change):
    """Turns MIG on or off. It stays on while the GPU has instances."""

    kind = "mig-mode"
    lost_at = "reload"
    alters_inventory = is_claims_layout = True

    enabled: bool

    async def apply(self, control: GpuControl) -> None:
        await control.set_mig_layout(lambda found: found if found.instances else Layout(self.enabled))

    async def undo(self, control: GpuControl) -> None:
        if self.enabled:
            await MigMode(enabled=False).apply(control)


@dataclass(frozen=True)
class MigInstance(Change):
    """Creates one GPU instance, with one compute instance that fills it."""

    kind = "mig-instance"
    lost_at = "reload"
    alters_inventory = is_claims_layout = True

    profile: str
    start: SliceIndex
    size: SliceCount

    @property
    def place(self) -> Place:
        return Place(self.profile, self.start, self.size)

    def made_instance(self) -> Place:
        return self.place

    def others(self, layout: Layout) -> tuple[Instance, ...]:
        """Return the layout's instances, apart from one at this place."""
        place = (self.start, self.profile)
        return tuple(each for each in layout.instances if (each.start, each.profile) != place)

    async def apply(self, control: GpuControl) -> None:
        instance = Instance(self.start, self.profile, (parse_kind(self.profile).slices,))
        await control.set_mig_layout(lambda found: Layout(True, (*self.others(found), instance)))

    async def undo(self, control: GpuControl) -> None:
        await control.set_mig_layout(lambda found: Layout(found.enabled, self.others(found)))


@dataclass(frozen=True)
class TimeSlice(Change):
    """Sets the length of the GPU's time slices. Only nvidia-smi can, and nothing reads it back."""

    kind = "time-slice"
    lost_at = "reload"

    interval: int

    async def apply(self, control: GpuControl) -> None:
        try:
            uuid, interval = control.gpu.uuid, str(self.interval)
            await control.run_smi("compute-policy", "-i", uuid, "--set-timeslice", interval)
        except (FileNotFoundError, ProgramError) as error:
            raise NothingChangedError(str(error)) from None

    async def undo(self, control: GpuControl) -> None:
        await TimeSlice(0).apply(control)


class ClaimHardware:
    """The MIG instances, MIG modes and time slices that claims have asked for."""

    def __init__(self, context: Context[DraSettings]) -> None:
        self._context = context
        self._claims = context.state.claims
        self._journal = context.gpus.journal
        self._released: list[Claim] = []
        self._time_slices: dict[str, int] = {}
        self._with_leftovers: set[str] = set()
        if self._journal.may_have_gaps:
            self._journal.may_have_gaps = False
            self._rebuild_journal()

    @property
    def has_changes(self) -> bool:
        return any(isinstance(it.change, MigMode | MigInstance | TimeSlice) for it in self._journal.all())

    def made(self, uuid: str) -> list[Place]:
        """Return the places of the instances that were made for claims on this GPU."""
        return [entry.change.place for entry in self._journal.entries(MigInstance) if entry.gpu == uuid]

    def released(self, claim: Claim) -> None:
        """Allow this claim's changes to be undone, even while other claims may still be unknown."""
        if not self._claims.current.complete:
            self._released.append(claim)

    def uuid_of(self, device: Claimed) -> str | None:
        """Return the device's UUID, or None if the GPU does not have that device now."""
        if device.iommu:
            return device.gpu
        gpu = self._gpu(device.gpu)
        if device.place is None:
            return None if gpu.mig_enabled and not device.admin else gpu.uuid
        # The GPU's minor number, with which the name begins, can change with the driver.
        _, ending = split_name(device.name)
        return next((part.uuid for name, _, part in named_devices([gpu]) if name.endswith(ending)), None)

    async def set_up(self, uid: str, device: Claimed, *, on_demand: bool) -> Claimed:
        """Set up the device for the claim, and return it with its UUID. Raises ClaimError.

        A device that is already set up is left alone.
        """
        if not (device.admin or device.iommu) and (
            on_demand or device.time_slice or self._entries(device.gpu)
        ):
            try:
                # The claim owns the device already, so nothing is withheld or waited for.
                async with self._context.gpus.reserve([device.gpu], None) as reservation:
                    await self._change(reservation, uid, device, on_demand=on_demand)
            except (ChangeError, NvmlError, OSError) as error:
                raise ClaimError(f"{device.name} cannot be set up: {error}") from None
        if uuid := self.uuid_of(device):
            return replace(device, uuid=uuid, made=not device.admin and device.place in self.made(device.gpu))
        if device.place is None:
            raise ClaimError(f"{device.name} cannot be given whole, because it has MIG on")
        hint = ", and admin access makes no instance" if device.admin else ""
        raise ClaimError(f"{device.name} does not exist{hint}")

    async def clean_up(self, uuids: set[str] | None = None) -> bool:
        """Undo what no claim needs, on these GPUs or on all. Return False if something cannot be undone."""
        for gpu in self._context.inventory.gpus:
            is_changed = self._entries(gpu.uuid) or gpu.uuid in self._with_leftovers
            if is_changed and (uuids is None or gpu.uuid in uuids) and self._context.inventory.driver:
                reservation = self._context.gpus.reservation()
                async with reservation.locked([gpu.uuid], spare_pods=False):
                    findings = await self._undo_unneeded(reservation, gpu.uuid)
                self._with_leftovers.discard(gpu.uuid)
                if findings:
                    self._with_leftovers.add(gpu.uuid)
                self._context.report(findings, topic=f"leftovers/{gpu.uuid}")
        return not self._with_leftovers

    async def keep_clean(self) -> None:
        """Undo what no claim needs, whenever that can be done. Runs until cancelled."""

        async def step() -> None:
            if not await self.clean_up():
                raise RetryLaterError

        await reconcile(step, retry=Backoff(1, 30))

    async def _change(self, reservation: Reservation, uid: str, device: Claimed, *, on_demand: bool) -> None:
        gpu, instance = device.gpu, device.place and MigInstance(*device.place)
        # An earlier claim's instance is never reused, since its process may still be there.
        earlier = [entry for entry in self._entries(gpu) if entry.change == instance and entry.owner != uid]
        for _, error in await reservation.undo(earlier):
            raise error

        if on_demand and self.uuid_of(device) is None:
            if instance is None:
                await reservation.apply(gpu, MigMode(enabled=False))
            elif instance.place not in self.made(gpu) and await self._exists(gpu, instance):
                raise ChangeError(f"an instance that somebody else made is at slice {instance.start}")
            else:
                async with reservation.inventory_frozen():
                    if not self._gpu(gpu).mig_enabled:
                        await reservation.apply(gpu, MigMode(enabled=True), owner=_ALL_CLAIMS)
                    await reservation.apply(gpu, instance, owner=uid)

        time_slice = TimeSlice(device.time_slice)
        is_recorded = any(entry.change == time_slice for entry in self._entries(gpu))
        if device.time_slice and not (is_recorded and self._time_slices.get(gpu) == device.time_slice):
            self._time_slices.pop(gpu, None)
            await reservation.apply(gpu, time_slice, owner=_ALL_CLAIMS)
            self._time_slices[gpu] = device.time_slice

    async def _undo_unneeded(self, reservation: Reservation, uuid: str) -> list[Finding]:
        """Return a finding for each change that cannot be undone. All but a time slice's withhold."""
        findings = []
        # Instances go first, since the mode is needed while one is left.
        for entry in sorted(self._entries(uuid), key=lambda entry: isinstance(entry.change, MigMode)):
            try:
                errors = [] if await self._is_needed(entry) else await reservation.undo([entry])
            except (NvmlError, ClaimError, OSError) as error:
                errors = [(entry, ChangeError(error))]
            findings += [self._leftover(entry, error) for _, error in errors]
        return findings

    async def _is_needed(self, entry: JournalEntry[Change]) -> bool:
        claims, change = self._claims.current, entry.change
        if isinstance(change, MigMode):
            return bool(self.made(entry.gpu))

        def is_used_by(claim: Claim) -> bool:
            if isinstance(change, MigInstance):  # a claim that is allocated anew keeps its UID
                places = {(device.gpu, device.place) for device in claim.devices}
                return claim.uid == entry.owner and (entry.gpu, change.place) in places
            return any(device.gpu == entry.gpu and device.time_slice for device in claim.devices)

        knows_its_users = claims.complete or any(map(is_used_by, self._released))
        if knows_its_users and not any(map(is_used_by, claims.admitted)):
            return False
        # If somebody has destroyed the instance, its successor at that place would not be ours.
        if isinstance(change, MigInstance) and self._instance_uuid(entry.gpu, change) is None:
            return await self._exists(entry.gpu, change)
        return True

    def _leftover(self, entry: JournalEntry[Change], error: ChangeError) -> Finding:
        problem, change = problems.CLAIM_LEFTOVER, entry.change
        if isinstance(change, MigInstance):
            message = f"An instance that was made for a claim is still there: {error}."
            return problem.found(message, device=self._instance_uuid(entry.gpu, change) or entry.gpu)
        if isinstance(change, MigMode):
            return problem.found(f"MIG is still on after a claim: {error}.", device=entry.gpu)
        finding = problem.found(f"A claim's time slice still holds: {error}.", device=entry.gpu)
        return replace(finding, withholds=False)

    def _rebuild_journal(self) -> None:
        for claim in self._claims.current.admitted:
            for device in claim.devices:
                if device.made and device.place:
                    self._journal.adopt(device.gpu, MigInstance(*device.place), claim.uid)
                elif device.time_slice:
                    self._journal.adopt(device.gpu, TimeSlice(device.time_slice), _ALL_CLAIMS)

    async def _exists(self, uuid: str, instance: MigInstance) -> bool:
        """Ask NVML, since the inventory shows no GPU instance that has no compute instance."""
        layout = (await self._context.gpus.read_mig(self._gpu(uuid))).layout
        return layout.instances != instance.others(layout)

    def _instance_uuid(self, uuid: str, instance: MigInstance) -> str | None:
        parts = (part for gpu in self._context.inventory.gpus if gpu.uuid == uuid for part in gpu.mig_devices)
        return next((part.uuid for part in parts if place_of(part) == instance.place), None)

    def _entries(self, uuid: str) -> list[JournalEntry[Change]]:
        ours = (
            entry
            for entry in self._journal.all()
            if isinstance(entry.change, MigMode | MigInstance | TimeSlice)
        )
        return [entry for entry in ours if entry.gpu == uuid and entry.owner]

    def _gpu(self, uuid: str) -> Gpu:
        if gpu := next((gpu for gpu in self._context.inventory.gpus if gpu.uuid == uuid), None):
            return gpu
        raise ClaimError(f"{uuid} is no longer on this node")
