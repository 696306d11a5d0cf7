"""Event sets. The one event is the Xid of a GPU that falls off the bus."""

import itertools
import time

from agent.sim.nvml import structs
from agent.sim.nvml.calls import POLL_SECONDS, Call, Out, Wide, answers
from agent.sim.nvml.codes import Code, NvmlError
from agent.sim.nvml.handles import EVENT_SET, Device
from agent.sim.state import Gpu

_SINGLE_BIT_ECC, _DOUBLE_BIT_ECC, _POWER_STATE, _XID, _CLOCK = 1, 2, 4, 8, 16
_SUPPORTED = _SINGLE_BIT_ECC | _DOUBLE_BIT_ECC | _POWER_STATE | _XID | _CLOCK
_FELL_OFF_THE_BUS = 79
_NO_INSTANCE = 0xFFFFFFFF

_handles = itertools.count(EVENT_SET << 56, 8)


@answers("nvmlEventSetCreate")
def create(call: Call, event_set: Out) -> None:
    handle = next(_handles)
    call.process.event_sets[handle] = {}
    event_set.put(structs.HANDLE, handle)


@answers("nvmlEventSetFree")
def free(call: Call, event_set: Wide) -> None:
    if call.process.event_sets.pop(event_set, None) is None:
        raise NvmlError(Code.INVALID_ARGUMENT)


@answers("nvmlDeviceGetSupportedEventTypes")
def supported(call: Call, gpu: Gpu, types: Out) -> None:
    types.put(structs.ULONGLONG, _SUPPORTED)


@answers("nvmlDeviceRegisterEvents")
def register(call: Call, gpu: Gpu, types: Wide, event_set: Wide) -> None:
    watched = _watched(call, event_set)
    if types & ~_SUPPORTED:
        raise NvmlError(Code.NOT_SUPPORTED)
    watched[gpu.index] = watched.get(gpu.index, 0) | types


@answers("nvmlEventSetWait", "nvmlEventSetWait_v2")
def wait(call: Call, event_set: Wide, event: Out, milliseconds: int) -> None:
    deadline = time.monotonic() + milliseconds / 1000
    watched = _watched(call, event_set)
    while True:
        for gpu in call.state.gpus:
            # A lost GPU says so once, and is then heard no more.
            if gpu.lost and watched.pop(gpu.index, 0) & _XID:
                fields = Device(gpu).handle, _XID, _FELL_OFF_THE_BUS, _NO_INSTANCE, _NO_INSTANCE
                return event.put(structs.EVENT_DATA, *fields)
        if (left := deadline - time.monotonic()) <= 0:
            raise NvmlError(Code.TIMEOUT)
        call.wait(min(left, POLL_SECONDS))
        call.require_module()


def _watched(call: Call, event_set: int) -> dict[int, int]:
    if event_set not in call.process.event_sets:
        raise NvmlError(Code.INVALID_ARGUMENT)
    return call.process.event_sets[event_set]
