"""The node's DRA devices as they are now, from the inventory and a few more questions to NVML."""

from contextlib import suppress
from typing import Any

from agent.plugin import Context, Gpu, NvmlError
from agent.plugin.dra import ClaimError
from agent.plugin.gpus import Offer
from agent.plugin.host import pci
from agent.plugin.loops import Trigger
from agent.plugin.model import (
    DRA_DRIVER,
    Assignment,
    DriverState,
    GpuApi,
    Place,
    Profile,
    Sharing,
    dra_names,
    gpu_name,
    is_dra_name,
    memory_limits,
    place_of,
    problems,
    split_name,
)
from agent.plugin.settings import DraSettings
from agent.plugins.dra.devices import Device, GpuDevices, gpu_devices, reasons_against
from agent.plugins.dra.hardware import ClaimHardware
from agent.plugins.dra.passthrough import vfio_attributes
from agent.plugins.dra.slices import SliceDevice, Traits, attributes_of

_START_OVER = "Delete the pod, to have it scheduled anew"
_PASSING = (problems.BEING_CHECKED.code, problems.INJECTION_OUTDATED.code)


class DeviceCatalog:
    """Finds the devices that claims can name, and describes them for the slices."""

    def __init__(self, context: Context[DraSettings]) -> None:
        self.invalidated = Trigger()
        self._context = context
        self.hardware = ClaimHardware(context)
        self._traits: dict[str, Traits] = {}
        self._profiles: dict[str, tuple[Profile, ...]] = {}
        self._unlisted: dict[str, list[Place]] = {}
        self._learned: dict[str, object] = {}

    @property
    def offers(self) -> dict[str, Offer]:
        return {offer.uuid: offer for offer in self._context.offers.resources.get(DRA_DRIVER, ())}

    def assignment(self, gpu: Gpu) -> Assignment:
        return self._context.state.assignments.current.by_uuid.get(gpu.uuid, Assignment())

    def gpu_named(self, device: str) -> Gpu | None:
        snapshot, (name, _) = self._context.inventory, split_name(device)
        if is_dra_name(name):
            names = dra_names(snapshot.addresses)
            return next((gpu for gpu, card in snapshot.on_vfio if names[card.bus_id] == name), None)
        return next((gpu for gpu in snapshot.gpus if gpu_name(gpu) == name), None)

    def is_on_demand(self, uuid: str) -> bool:
        state = self._context.state
        assignment = state.assignments.current.by_uuid.get(uuid, Assignment())
        return state.schedulable.current.is_on_demand(assignment)

    def devices_of(self, gpu: Gpu) -> GpuDevices:
        if gpu in self._context.inventory.detached:
            name = dra_names(self._context.inventory.addresses)[gpu.bus_id or ""]
            memory = pci.addressable_memory(self._context.host, gpu.bus_id or "")
            return GpuDevices(
                gpu, (Device(name, gpu, gpu.uuid, {"addressableMemory": memory}, is_vfio=True),), {}
            )
        profiles = self._profiles.get(gpu.uuid, ()) if self.is_on_demand(gpu.uuid) else ()
        return gpu_devices(gpu, profiles, self.hardware.made(gpu.uuid), self._unlisted.get(gpu.uuid, ()))

    def find(self, name: str) -> Device | None:
        gpu = self.gpu_named(name)
        devices = self.devices_of(gpu).devices if gpu else ()
        return next((device for device in devices if device.name == name), None)

    def require(self, name: str) -> Device:
        """Return the device, or raise a ClaimError that says why DRA does not have it."""
        gpu = self.gpu_named(name)
        if is_dra_name(name) and not (gpu and gpu.uuid in self.offers):
            raise ClaimError(f"{name[:100]} is not on offer through VFIO now. `gpu-agent status` says why")
        if gpu and gpu.uuid not in self.offers:
            is_starting = not self._context.state.assignments.current.by_uuid
            if is_starting or self.assignment(gpu).resource == DRA_DRIVER:
                raise ClaimError(self.why_none() or f"GPU {gpu.index} is still being checked")
            raise ClaimError(f"GPU {gpu.index} belongs to the device plugin now. {_START_OVER}")
        if device := self.find(name):
            return device
        if gpu is None and (reason := self.why_none()):
            raise ClaimError(reason)
        node = self._context.state.settings.current.node_name
        raise ClaimError(f"unknown device {name[:100]!r}: {node} has none of that name now. {_START_OVER}")

    def why_none(self) -> str | None:
        """Return the reason for which every device is withheld, if there is one."""
        for finding in self._context.state.findings.current.all:
            if finding.withholds and finding.device is None and finding.api is not GpuApi.DEVICE_PLUGIN:
                return finding.in_words
        return None

    def has_settled(self, names: list[str]) -> bool:
        """Return False just after a start or a new driver, while nothing is known of these devices."""
        snapshot, offers = self._context.inventory, self.offers
        if any(not (gpu and gpu.uuid in offers) for gpu in map(self.gpu_named, filter(is_dra_name, names))):
            return False  # after a boot, a GPU is on its way to VFIO
        if snapshot.driver is None or all(map(is_dra_name, names)):
            return snapshot.state is not DriverState.STARTING
        named = filter(None, map(self.gpu_named, names))
        gpus = [gpu for gpu in named if self.assignment(gpu).resource == DRA_DRIVER]
        return bool(self._context.state.assignments.current.by_uuid) and all(
            gpu.uuid in offers and not any(finding.code in _PASSING for finding in offers[gpu.uuid].withheld)
            for gpu in gpus
        )

    def entries(self) -> list[tuple[GpuDevices, list[SliceDevice]]]:
        snapshot, offers, found = self._context.inventory, self.offers, []
        for gpu in snapshot.gpus:
            if offer := offers.get(gpu.uuid):
                of_gpu, traits = self.devices_of(gpu), self._traits.get(gpu.uuid, Traits())
                shared = offer.sharing is Sharing.MEMORY
                installed = self._context.state.installed.current
                enforces = not memory_limits.why_not_enforced(gpu, installed, DRA_DRIVER)
                entries = [
                    SliceDevice(
                        device,
                        attributes_of(device, traits, snapshot)
                        | {"memoryLimits": {"bool": enforces and not device.place}},
                        reasons_against(device, offer),
                        shared,
                        any(each.degraded for each in offer.with_parts),
                    )
                    for device in of_gpu.devices
                ]
                found.append((of_gpu, entries))
        for gpu, _ in snapshot.on_vfio:
            if (offer := offers.get(gpu.uuid)) and offer.passthrough:
                of_gpu, attributes = (
                    self.devices_of(gpu),
                    vfio_attributes(self._context.host, offer.passthrough),
                )
                entry = SliceDevice(
                    of_gpu.devices[0], attributes, offer.withheld, degraded=bool(offer.degraded)
                )
                found.append((of_gpu, [entry]))
        return found

    def invalidate(self, uuids: set[str]) -> None:
        """Have these GPUs read again. A claim has failed on them, perhaps over an unlisted instance."""
        self._learned = {uuid: key for uuid, key in self._learned.items() if uuid not in uuids}
        self.invalidated.fire()

    async def learn(self, gpu: Gpu) -> bool:
        """Ask NVML about the GPU if its driver or layout has changed. Return False to be called again."""
        context, on_demand = self._context, self.is_on_demand(gpu.uuid) and gpu.mig_enabled is not None
        if (driver := context.inventory.driver) is None:
            return True
        key = (driver.version, on_demand, gpu.mig_enabled, gpu.mig_devices)
        if self._learned.get(gpu.uuid) != key:
            with suppress(NvmlError):
                root = pci.root_complex(context.host, gpu.bus_id or "none")
                told = {**await context.nvml.ask(gpu, "traits"), "pcie_root": root}
                read: dict[str, Any] = {name: value for name, value in told.items() if value is not None}
                self._traits[gpu.uuid] = self._traits.get(gpu.uuid, Traits())._replace(**read)
                if on_demand:
                    await self._learn_layout(gpu)
                self._learned[gpu.uuid] = None if on_demand and self._unlisted[gpu.uuid] else key
        return self._learned.get(gpu.uuid) == key

    async def _learn_layout(self, gpu: Gpu) -> None:
        ours = self.hardware.made(gpu.uuid)
        state = await self._context.gpus.read_mig(gpu)
        listed = {*ours, *self.hardware.made(gpu.uuid), *map(place_of, gpu.mig_devices)}
        sizes = {profile.name: profile.size for profile in state.profiles}
        places = (Place(each.profile, each.start, sizes[each.profile]) for each in state.layout.instances)
        self._unlisted[gpu.uuid] = [place for place in places if place not in listed]
        # Older drivers tell profiles only with MIG on.
        told = tuple(profile for profile in state.profiles if profile.memory_mib)
        self._profiles[gpu.uuid] = told or self._profiles.get(gpu.uuid, ())
