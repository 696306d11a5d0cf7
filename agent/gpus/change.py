"""A change to a GPU, and the controls with which it is made."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

import anyio

from agent.driver.watcher import DriverWatcher
from agent.host.blocking import off_loop
from agent.host.programs import run_from_driver
from agent.host.tree import Host
from agent.model.claims import Place
from agent.model.devices import Gpu
from agent.model.holders import Allocation
from agent.model.mig.layout import Layout
from agent.model.mig.steps import Step, steps_between
from agent.nvml.mig import read_mig, take_step
from agent.nvml.process import RESET_REQUIRED, NvmlError
from agent.nvml.session import CHANGE_FACTOR
from agent.state.shared import State

# A program that is stuck in the kernel outlives the kill at its deadline.
_KILL_SECONDS = 5
# A change of mode, then the instances, then a read that finds nothing left to do; and one to spare.
_MIG_ROUNDS = 4


class ChangeError(Exception):
    """A change could not be recorded, made or undone."""


class NothingChangedError(ChangeError):
    """A change failed before it had any effect, so there is nothing to undo."""


class NeedsRebootError(ChangeError):
    """A change has been made, but takes effect only after a reboot."""


class ResetError(ChangeError, OSError):
    """A reset has failed. The text says why, and names whoever holds it."""

    def __init__(self, message: str, *, had_no_effect: bool = False, is_in_use: bool = False) -> None:
        super().__init__(message)
        self.had_no_effect, self.is_in_use = had_no_effect, is_in_use


class Change(ABC):
    """One change to one GPU. A subclass is a frozen dataclass, whose fields are stored in the journal.

    The fields must say how to undo the change. After a crash, either method may be called again,
    whether the change was made whole, in part or not at all.
    """

    kind: ClassVar[str]
    """Its name in the journal, which must never change."""
    lost_at: ClassVar[Literal["reload", "reboot", "never"]]
    """When the GPU forgets the change by itself. The journal then drops it too."""
    alters_inventory: ClassVar[bool] = False
    """Devices come or go with it. The inventory stands still while it is made, and is read anew."""
    is_claims_layout: ClassVar[bool] = False
    """It is part of a MIG layout that goes with its claims."""
    resumable: ClassVar[bool] = False
    """If it is interrupted, its plugin takes it up again. Otherwise the agent undoes it."""
    outlasts_plugin: ClassVar[bool] = True
    """If False, the agent undoes it once the plugin that owns it is turned off."""
    detaches: ClassVar[bool] = False
    """It takes the GPU from NVIDIA's driver, and is undone without NVML."""

    @abstractmethod
    async def apply(self, control: "GpuControl") -> None: ...

    @abstractmethod
    async def undo(self, control: "GpuControl") -> None: ...

    def made_instance(self) -> Place | None:
        """Return the MIG instance that undoing it destroys, if it has made one."""
        return None


@dataclass(frozen=True, slots=True)
class GpuControl:
    """The means to change one GPU. Only a locked reservation hands it out."""

    _uuid: str
    _driver: DriverWatcher
    host: Host
    _held: Mapping[str, Allocation]
    _progress: Callable[[str], None]
    _inventory_is_frozen: bool
    _reset: Callable[[str], Awaitable[None]]
    _state: State

    @property
    def gpu(self) -> Gpu:
        """Return the GPU as it was last read, since a reset can change its minor number."""
        for gpu in self._driver.latest.all_gpus:
            if gpu.uuid == self._uuid:
                return gpu
        raise ChangeError(f"NVML no longer lists {self._uuid}")

    @property
    def is_detached(self) -> bool:
        """Say whether NVIDIA's driver did not have the GPU when it was last read."""
        return self.gpu in self._driver.latest.detached

    async def ask(self, query: Any, *arguments: object) -> Any:
        """Run an NVML query on this GPU. Raises NvmlError."""
        return await self._driver.nvml.ask(self.gpu, query, *arguments)

    async def run_smi(self, *words: str, seconds: float = 20) -> None:
        """Run the driver's own nvidia-smi. Raises OSError."""
        driver = self._driver.latest.driver
        if driver is None:
            raise FileNotFoundError("the driver is not in use")
        with anyio.move_on_after(seconds + _KILL_SECONDS):
            await off_loop(partial(run_from_driver, self.host, driver, "nvidia-smi", *words, seconds=seconds))
            return
        raise TimeoutError(f"it did not end within {seconds:g} s")

    async def reset(self) -> None:
        """Reset the GPU, for a change that `alters_inventory`. Raises ResetError, which is an OSError."""
        if not self._inventory_is_frozen:  # the rest of the change would be seen half made
            raise NothingChangedError("a change that resets the GPU must set alters_inventory")
        await self._reset(self._uuid)

    @property
    def change_seconds(self) -> float:
        """Return how long a reset, or a change like it, may take."""
        return CHANGE_FACTOR * self._state.settings.current.driver.timeout

    def note_reset(self) -> None:
        """Tell the plugins that the GPU starts afresh, without its settings."""
        self._state.resets.set(self._state.resets.current + Counter([self._uuid]))

    def nvml_closed(self) -> AbstractAsyncContextManager[None]:
        """Keep the agent's own worker off every GPU inside the block."""
        return self._driver.nvml_closed()

    def require_no_pod(self, *parts: str | None) -> None:
        """Raise ChangeError if a pod holds the GPU, or one of these MIG devices of it.

        The driver refuses only for a process. After a crash, a pod can have come since the wait ended.
        """
        for uuid in (self._uuid, *parts):
            if uuid and uuid in self._held:
                raise ChangeError(f"GPU {self.gpu.index} is held by {self._held[uuid]}")

    async def set_mig_layout(self, goal: Callable[[Layout], Layout], keep: tuple[str, ...] = ()) -> None:
        """Bring the GPU to the layout that `goal` makes of its present one. Raises ChangeError.

        Among compute instances that are alike, those in `keep` and those that pods hold stay.
        """
        doing, index = "read its layout", self.gpu.index
        try:
            for _ in range(_MIG_ROUNDS):
                state = await read_mig(self._driver.nvml, self.gpu, {*keep, *self._held})
                target = goal(state.layout)
                steps = steps_between(state, target)
                if not steps:
                    return
                self.require_no_pod(*(step.compute.uuid for step in steps if step.compute))
                for step in steps:
                    doing = str(step)
                    self._progress(f"GPU {index}: {step}")
                    if not step.profile:
                        await self._set_mig_mode(step, target.enabled)
                        break
                    await take_step(self._driver.nvml, self.gpu, state, step)
        except NvmlError as error:
            raise ChangeError(f"GPU {index} could not {doing}: {error}") from None
        raise ChangeError(f"GPU {index} does not keep what it is told to {doing}")

    async def _set_mig_mode(self, step: Step, enabled: bool) -> None:
        async def has_taken_effect() -> bool:
            return (await read_mig(self._driver.nvml, self.gpu)).layout.enabled == enabled

        status = await self.ask("set_mig_mode", enabled)
        if await has_taken_effect():
            return
        why = "the driver cannot reset it"
        if status != RESET_REQUIRED:
            try:
                await self.reset()
                why = "a reset did not bring it"
            except ResetError as error:
                why = str(error)
            if await has_taken_effect():
                return
        raise NeedsRebootError(f"GPU {self.gpu.index} could not {step}: {why}")
