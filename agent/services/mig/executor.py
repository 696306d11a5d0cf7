"""Brings GPUs to given layouts, from whatever they are in. It neither waits for holders nor undoes."""

from collections.abc import Callable, Mapping
from functools import partial

from agent.host.blocking import off_loop
from agent.host.programs import run_from_driver
from agent.host.tree import Host
from agent.model.devices import Gpu
from agent.model.inventory import Snapshot
from agent.model.mig.layout import Layout
from agent.model.mig.steps import Step, steps_between
from agent.nvml.access import Nvml
from agent.nvml.mig import read_mig, take_step
from agent.nvml.process import RESET_REQUIRED, NvmlError
from agent.services.driver.exclusive import Exclusive

_RESET_SECONDS = 120
# A change of mode, then the instances, then a look that finds nothing left; and one to spare.
_ROUNDS = 4


class StepError(Exception):
    pass


class NeedsRebootError(StepError):
    pass


class Executor:
    def __init__(self, host: Host, nvml: Nvml, driver: Exclusive, progress: Callable[[str], None]) -> None:
        self._host = host
        self._nvml = nvml
        self._driver = driver
        self._progress = progress

    async def reach(self, targets: Mapping[str, Layout], *, persist: bool = False) -> None:
        """With `persist`, one GPU's failure does not stop the others. One reboot serves all that need it."""
        failures: list[StepError] = []
        for uuid, target in targets.items():
            try:
                await self._reach(uuid, target)
            except StepError as error:
                if not (persist or isinstance(error, NeedsRebootError)):
                    raise
                failures.append(error)
        if failures:
            raise failures[0]

    async def _reach(self, uuid: str, target: Layout) -> None:
        doing = "read its layout"
        try:
            for _ in range(_ROUNDS):
                gpu = _find(self._driver.snapshot, uuid)
                state = await read_mig(self._nvml, gpu)
                if not (steps := steps_between(state, target)):
                    return
                for step in steps:
                    doing = str(step)
                    self._progress(f"GPU {gpu.index}: {step}")
                    if not step.profile:
                        await self._set_mode(gpu, step, target.enabled)
                        break
                    await take_step(self._nvml, gpu, state, step)
        except NvmlError as error:
            raise StepError(f"{_name(self._driver.snapshot, uuid)} could not {doing}: {error}") from None
        raise StepError(f"{_name(self._driver.snapshot, uuid)} does not keep what it is told to {doing}")

    async def _set_mode(self, gpu: Gpu, step: Step, enabled: bool) -> None:
        status = await self._nvml.ask(gpu, "set_mig_mode", enabled)
        if (await read_mig(self._nvml, gpu)).layout.enabled == enabled:
            return
        why = "the driver cannot reset it"
        if status != RESET_REQUIRED and (driver := self._driver.snapshot.driver):
            self._progress(f"GPU {gpu.index}: reset")
            reset = partial(
                run_from_driver, self._host, driver, "nvidia-smi", "-r", "-i", gpu.bus_id or gpu.uuid
            )
            try:
                async with self._driver.hands_off():
                    await off_loop(lambda: reset(seconds=_RESET_SECONDS))
                why = "a reset did not bring it"
            except OSError as error:
                why = f"nvidia-smi -r failed: {error}"
            if (await read_mig(self._nvml, _find(self._driver.snapshot, gpu.uuid))).layout.enabled == enabled:
                return
        raise NeedsRebootError(f"GPU {gpu.index} could not {step}: {why}")


def _find(snapshot: Snapshot, uuid: str) -> Gpu:
    if gpu := next((gpu for gpu in snapshot.gpus if gpu.uuid == uuid), None):
        return gpu
    raise NvmlError("NVML no longer lists it")


def _name(snapshot: Snapshot, uuid: str) -> str:
    return next((f"GPU {gpu.index}" for gpu in snapshot.gpus if gpu.uuid == uuid), uuid)
