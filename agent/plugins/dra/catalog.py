"""The node's devices as they are now, from the inventory and the little that it leaves out."""

from contextlib import suppress

from agent.host import pci
from agent.model.devices import Gpu
from agent.model.mig.layout import Profile
from agent.model.roles import DRA_DRIVER, Role, Sharing
from agent.nvml.mig import read_mig
from agent.nvml.process import NvmlError
from agent.plugin import Context
from agent.plugins.dra.attributes import Traits, attributes_of
from agent.plugins.dra.devices import Card, Device, card_of, reasons_against
from agent.plugins.dra.hardware import Hardware
from agent.plugins.dra.slices import Entry
from agent.services.mig.profiles import KnownProfiles
from agent.settings.dra import DraSettings
from agent.state.offers import Offer


class Catalog:
    def __init__(self, context: Context[DraSettings], hardware: Hardware) -> None:
        self._context = context
        self._hardware = hardware
        self._traits: dict[str, Traits] = {}
        self._profiles: dict[str, tuple[Profile, ...]] = {}
        self._learned: dict[str, object] = {}

    @property
    def offers(self) -> dict[str, Offer]:
        return {offer.uuid: offer for offer in self._context.offers.resources.get(DRA_DRIVER, ())}

    def role(self, gpu: Gpu) -> Role:
        return self._context.state.roles.current.by_uuid.get(gpu.uuid, Role())

    def gpu_named(self, device: str) -> Gpu | None:
        name = device.partition("-mig-")[0]
        return next((gpu for gpu in self._context.inventory.gpus if f"gpu-{gpu.minor}" == name), None)

    def card(self, gpu: Gpu, *, on_demand: bool = True) -> Card:
        profiles = self._profiles.get(gpu.uuid, ()) if on_demand and self.role(gpu).mig_on_demand else ()
        return card_of(gpu, profiles, self._hardware.made(gpu.uuid))

    def find(self, name: str) -> Device | None:
        gpu = self.gpu_named(name)
        return next(
            (device for device in (self.card(gpu).devices if gpu else ()) if device.name == name), None
        )

    def entries(self, *, on_demand: bool) -> list[tuple[Card, list[Entry]]]:
        snapshot, offers, found = self._context.inventory, self.offers, []
        for gpu in snapshot.gpus:
            if offer := offers.get(gpu.uuid):
                card, traits = self.card(gpu, on_demand=on_demand), self._traits.get(gpu.uuid, Traits())
                shared = offer.sharing is Sharing.MEMORY
                entries = [
                    Entry(
                        device,
                        attributes_of(device, traits, snapshot),
                        reasons_against(device, offer),
                        shared,
                    )
                    for device in card.devices
                ]
                found.append((card, entries))
        return found

    async def learn(self, gpu: Gpu) -> bool:
        """Asks NVML once for each driver. False if that has to be tried again."""
        context, on_demand = self._context, self.role(gpu).mig_on_demand and gpu.mig_enabled is not None
        if (driver := context.inventory.driver) is None:
            return True
        # Older drivers tell profiles only with MIG on.
        key = (driver.version, on_demand, bool(gpu.mig_enabled or self._profiles.get(gpu.uuid)))
        if self._learned.get(gpu.uuid) != key:
            with suppress(NvmlError):
                root = pci.root_complex(context.host, gpu.bus_id or "none")
                self._traits[gpu.uuid] = Traits(**await context.nvml.ask(gpu, "traits"), pcie_root=root)
                if on_demand:
                    [state] = KnownProfiles(context.host).complete([await read_mig(context.nvml, gpu)])
                    self._profiles[gpu.uuid] = tuple(
                        profile for profile in state.profiles if profile.memory_mib
                    )
                self._learned[gpu.uuid] = key
        return self._learned.get(gpu.uuid) == key
