"""What claims change on a GPU: MIG instances, the MIG mode and the time slice. And undoing it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import anyio

from agent.host.blocking import off_loop
from agent.host.programs import run_from_driver
from agent.host.store import Store
from agent.kubelet.dra import ClaimError
from agent.model.claims import Claim, Claimed, Place, named_devices, place_of
from agent.model.devices import Gpu
from agent.model.holders import Holders
from agent.model.mig.layout import Instance, Layout, parse_kind
from agent.model.paths import RUN_DIR, under
from agent.model.problems.dra import CLAIM_LEFTOVER
from agent.nvml.mig import read_mig
from agent.nvml.process import NvmlError
from agent.plugin import Context, Finding
from agent.services.mig.executor import Executor, StepError
from agent.settings.dra import DraSettings

_SMI_SECONDS = 20
_UNKNOWN = -1


@dataclass(frozen=True, slots=True)
class _Changes:
    """On one GPU. Each is written down before it is made, and nothing else is ever undone."""

    instances: tuple[Place, ...] = ()
    mig_turned_on: bool = False
    time_slice: int = 0


@dataclass(frozen=True, slots=True)
class _Journal:
    """A reboot undoes all of it."""

    boot: str = ""
    gpus: dict[str, _Changes] = field(default_factory=dict)


class Hardware:
    def __init__(self, context: Context[DraSettings]) -> None:
        self._context = context
        self._store = Store(context.host, under(RUN_DIR, "dra.json"), _Journal, context.state.findings.report)
        stored, boot = self._store.load(), context.state.claims.current.boot
        self._journal = stored if stored and stored.boot == boot else _Journal(boot)
        self._locks = defaultdict[str, anyio.Lock](anyio.Lock)
        self._ended: set[tuple[str, Place | None]] = set()
        self._stuck: set[str] = set()

    @property
    def has_leftovers(self) -> bool:
        return bool(self._stuck)

    def made(self, uuid: str) -> tuple[Place, ...]:
        return self._changes(uuid).instances

    def ended(self, claim: Claim) -> None:
        """What it had can be undone, even while there may be claims that we do not know of."""
        if not self._context.state.claims.current.complete:
            self._ended |= {(device.gpu, device.place) for device in claim.devices if not device.admin}

    async def provide(self, device: Claimed, *, on_demand: bool) -> str:
        """Returns the device's UUID. This is quick if all is as it should be. Raises ClaimError."""
        async with self._locks[device.gpu]:
            gpu = self._gpu(device.gpu)
            try:
                if on_demand and not device.admin and self.uuid_of(device) is None:
                    await (self._make(gpu, device.place) if device.place else self._turn_mig_off(gpu))
                if device.time_slice and device.time_slice != self._changes(gpu.uuid).time_slice:
                    await self._set_time_slice(gpu, device.time_slice)
            except (StepError, NvmlError, OSError) as error:
                raise ClaimError(f"{device.name} cannot be set up: {error}") from None
            if uuid := self.uuid_of(device):
                return uuid
        if device.place is None:
            raise ClaimError(f"{device.name} cannot be given whole, because it has MIG on")
        raise ClaimError(
            f"{device.name} does not exist" + ", and admin access makes no instance" * device.admin
        )

    async def tidy(self, uuids: set[str] | None = None) -> None:
        """Undoes what no claim needs. What cannot be undone yet withholds its device."""
        for uuid in self._journal.gpus.keys() & (self._journal.gpus.keys() if uuids is None else uuids):
            async with self._locks[uuid]:
                snapshot = self._context.inventory
                if snapshot.driver and any(gpu.uuid == uuid for gpu in snapshot.gpus):
                    findings = await self._tidy(uuid)
                    self._stuck = self._stuck | {uuid} if findings else self._stuck - {uuid}
                    self._context.report(findings, topic=f"leftovers/{uuid}")

    async def _tidy(self, uuid: str) -> list[Finding]:
        claims, findings = self._context.state.claims.current, []

        def needed() -> list[Claimed]:
            current = self._context.state.claims.current.by_uid.values()
            return [
                device
                for claim in current
                for device in claim.devices
                if device.gpu == uuid and not device.admin
            ]

        def may_undo(place: Place | None) -> bool:
            return claims.complete or (uuid, place) in self._ended

        for place in self.made(uuid):
            part = next((part for part in self._gpu(uuid).mig_devices if place_of(part) == place), None)
            # One that is not there is half made, or went with the driver. Its successor would not be ours.
            if part is None or (may_undo(place) and all(device.place != place for device in needed())):
                try:
                    await self._destroy(uuid, place)
                except (StepError, OSError) as error:
                    message = f"An instance that was made for a claim is still there: {error}."
                    findings.append(CLAIM_LEFTOVER.found(message, device=part.uuid if part else uuid))
        try:
            if (
                self._changes(uuid).mig_turned_on
                and not self.made(uuid)
                and not any(d.place for d in needed())
            ):
                await self._turn_mig_off(self._gpu(uuid))
            if self._changes(uuid).time_slice and may_undo(None) and not any(d.time_slice for d in needed()):
                await self._set_time_slice(self._gpu(uuid), 0)
        except (StepError, OSError) as error:
            findings.append(
                CLAIM_LEFTOVER.found(f"What a claim set on a GPU still holds: {error}.", device=uuid)
            )
        return findings

    async def _make(self, gpu: Gpu, place: Place) -> None:
        wanted = Instance(place.start, place.profile, (parse_kind(place.profile).slices,))
        changes, layout = self._changes(gpu.uuid), (await read_mig(self._context.nvml, gpu)).layout
        if place not in changes.instances and any(found.start == place.start for found in layout.instances):
            raise StepError(f"an instance that somebody else made is at slice {place.start}")
        instances = tuple(dict.fromkeys((*changes.instances, place)))
        self._record(gpu.uuid, instances=instances, mig_turned_on=changes.mig_turned_on or not layout.enabled)
        await self._amend(gpu.uuid, lambda found: Layout(True, (*_without(found, place), wanted)))

    async def _destroy(self, uuid: str, place: Place) -> None:
        await self._amend(uuid, lambda found: Layout(found.enabled, _without(found, place)))
        self._record(uuid, instances=tuple(other for other in self.made(uuid) if other != place))

    async def _turn_mig_off(self, gpu: Gpu) -> None:
        await self._amend(gpu.uuid, lambda found: found if found.instances else Layout(enabled=False))
        self._record(gpu.uuid, mig_turned_on=False)

    async def _amend(self, uuid: str, change: Callable[[Layout], Layout]) -> None:
        context, failure = self._context, None
        async with context.driver.exclusive() as driver:
            # Claims have been held against one another already, and the driver refuses for a process.
            executor = Executor(context.host, context.nvml, driver, Holders(), context.log.info)
            try:
                await executor.amend(uuid, change)
            except StepError as error:  # the inventory must show how far it got
                failure = error
        if failure:
            raise failure

    async def _set_time_slice(self, gpu: Gpu, interval: int) -> None:
        if (driver := self._context.inventory.driver) is None:
            raise OSError("the driver is not in use")
        self._record(gpu.uuid, time_slice=_UNKNOWN)
        words = ("compute-policy", "-i", gpu.uuid, "--set-timeslice", str(interval))
        await off_loop(
            lambda: run_from_driver(self._context.host, driver, "nvidia-smi", *words, seconds=_SMI_SECONDS)
        )
        self._record(gpu.uuid, time_slice=interval)

    def _record(self, uuid: str, **changes: Any) -> None:
        gpus = self._journal.gpus | {uuid: replace(self._changes(uuid), **changes)}
        journal = replace(
            self._journal, gpus={key: value for key, value in gpus.items() if value != _Changes()}
        )
        if not self._store.save(journal):
            raise OSError(f"{self._store.path} cannot be written")
        self._journal = journal

    def _changes(self, uuid: str) -> _Changes:
        return self._journal.gpus.get(uuid, _Changes())

    def _gpu(self, uuid: str) -> Gpu:
        if gpu := next((gpu for gpu in self._context.inventory.gpus if gpu.uuid == uuid), None):
            return gpu
        raise ClaimError(f"{uuid} is no longer on this node")

    def uuid_of(self, device: Claimed) -> str | None:
        """Going by the hardware."""
        gpu = self._gpu(device.gpu)
        if device.place is None:
            return None if gpu.mig_enabled and not device.admin else gpu.uuid
        tail = device.name.partition("-mig-")[
            2
        ]  # the GPU's minor, and so the rest, can change with the driver
        return next(
            (part.uuid for name, _, part in named_devices([gpu]) if name.endswith(f"-mig-{tail}")), None
        )


def _without(layout: Layout, place: Place) -> tuple[Instance, ...]:
    return tuple(
        found for found in layout.instances if (found.start, found.profile) != (place.start, place.profile)
    )
