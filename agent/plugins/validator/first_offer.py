"""Decides when a new GPU stops waiting for its first CUDA check, and may be offered."""

from collections.abc import Callable, Container
from dataclasses import replace
from math import inf

import anyio

from agent.plugin import Context, Gpu
from agent.plugin.model import DRA_DRIVER, problems
from agent.plugins.validator.layouts import computing_devices
from agent.plugins.validator.obstacles import Obstacles, withheld_by_others
from agent.plugins.validator.results import ResultStore
from agent.plugins.validator.settings import ValidatorSettings

REPEAT_SECONDS = 1
# GPUs that are checked together are offered together, or the first pod would have only some to choose from.
_TOGETHER_SECONDS = 5
_TEMPORARY = (problems.BEING_CHECKED.code, problems.HANDOVER.code, problems.MIG_CHANGING.code)


class FirstOffers:
    """Adds each GPU to the admitted ones once it is checked, cannot be checked, or has waited too long."""

    def __init__(
        self, context: Context[ValidatorSettings], results: ResultStore, obstacles: Obstacles
    ) -> None:
        self._context, self._results, self._obstacles = context, results, obstacles
        self._waiting_since: dict[str, float] = {}

    def update(self, running: Container[str], is_repeating: Callable[[str], bool]) -> list[float]:
        """Admit every GPU that need wait no longer, and return the seconds until each deadline."""
        context, results, now = self._context, self._results.current, anyio.current_time()
        # This allows for one check that hangs, and for its repetition.
        timeout = 2 * context.settings.cuda_timeout + REPEAT_SECONDS
        admitted, checked, waiting = set(results.admitted), set(), {}
        for gpu in context.inventory.gpus:
            since = self._waiting_since.get(gpu.uuid, now)
            devices = [device.uuid for _, device in computing_devices(gpu)]
            if gpu.uuid in admitted or self._obstacles.for_node() or self._is_in_use(gpu):
                admitted.add(gpu.uuid)
            elif self._has_nothing_to_offer(gpu):
                continue  # its wait begins when it has something
            elif not any(is_repeating(uuid) or self._awaits_result(gpu, uuid) for uuid in devices):
                checked.add(gpu.uuid)
            # A running check has a deadline of its own, which allows for a busy node.
            elif now - since >= timeout and not any(uuid in running for uuid in devices):
                context.log.warning("Offering a GPU whose CUDA check is overdue", device=gpu.uuid)
                admitted.add(gpu.uuid)
            else:
                waiting[gpu.uuid] = since
        self._waiting_since = waiting
        delays = [since + timeout - now for since in waiting.values() if now - since < timeout]
        wait_for_others = min(waiting.values(), default=-inf) + _TOGETHER_SECONDS - now
        if checked and wait_for_others > 0:
            delays.append(wait_for_others)
        else:
            admitted |= checked
        self._results.save(replace(results, admitted=frozenset(admitted)))
        return delays

    def restart_waits(self) -> None:
        """Let no check become overdue while there is no driver to run it."""
        self._waiting_since = {}

    def _is_in_use(self, gpu: Gpu) -> bool:
        state = self._context.state
        held = state.holders.current.devices
        return gpu.uuid in state.mps.current.involved or any(device.uuid in held for device in gpu.devices)

    def _has_nothing_to_offer(self, gpu: Gpu) -> bool:
        """Say whether the GPU has no device to offer.

        A GPU in MIG mode with no instances has none, unless instances can be made on it for claims.
        """
        assignment = self._context.state.assignments.current.by_uuid.get(gpu.uuid)
        is_for_claims = assignment is not None and assignment.resource == DRA_DRIVER
        is_empty = not computing_devices(gpu) and not is_for_claims
        return is_empty or bool(withheld_by_others(self._context, None, gpu.uuid))

    def _awaits_result(self, gpu: Gpu, device: str) -> bool:
        """Say whether a result of the device's check is still to come.

        None comes if NVML cannot list the GPU's processes, or if the device is withheld for a lasting reason.
        """
        if device in self._results.current.by_uuid:
            return False
        if gpu.uuid in self._context.state.holders.current.failing_gpus:
            return False
        return all(finding.code in _TEMPORARY for finding in withheld_by_others(self._context, device))
