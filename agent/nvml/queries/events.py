"""NVML's events, passed on to the agent as they come. They have a socket and a thread of their own."""

import ctypes
import json
import socket
import threading
import time
from contextlib import suppress
from typing import Any

import pynvml

from agent.nvml.queries.calls import optional

_KINDS = {
    pynvml.nvmlEventTypeXidCriticalError: "xid",
    pynvml.nvmlEventTypeDoubleBitEccError: "ecc",
    pynvml.nvmlEventTypeGpuRecoveryAction: "recovery-action",
    pynvml.nvmlEventTypeGpuUnavailableError: "unavailable",
}
_WHOLE_GPU = 0xFFFFFFFF
_WAIT_MILLISECONDS = 5000


class Relay:
    def __init__(self) -> None:
        self._channel: socket.socket | None = None
        self._set: Any = None
        # A lost GPU may not even tell its UUID, so handles are matched by address.
        self._uuids: dict[int | None, str] = {}

    def open(self, descriptor: int) -> None:
        self._channel = socket.socket(fileno=descriptor)
        with suppress(BlockingIOError):  # nobody may be listening
            self._channel.send(b'{"kind": "new-worker"}', socket.MSG_DONTWAIT)

    def watch(self, handle: Any) -> None:
        if _address(handle) in self._uuids:
            return
        if self._set is None and (created := optional(pynvml.nvmlEventSetCreate)):
            self._set = created
        supported = optional(pynvml.nvmlDeviceGetSupportedEventTypes, handle) or 0
        first = not self._uuids
        if self._set is not None and supported & sum(_KINDS):
            self._uuids[_address(handle)] = pynvml.nvmlDeviceGetUUID(handle)
            optional(pynvml.nvmlDeviceRegisterEvents, handle, supported & sum(_KINDS), self._set)
            if first:
                threading.Thread(target=self._relay, daemon=True).start()

    def _relay(self) -> None:
        assert self._channel is not None
        while True:
            try:
                data = pynvml.nvmlEventSetWait_v2(self._set, _WAIT_MILLISECONDS)
            except pynvml.NVMLError as error:
                if error.value == pynvml.NVML_ERROR_FUNCTION_NOT_FOUND:
                    return
                if error.value != pynvml.NVML_ERROR_TIMEOUT:
                    time.sleep(1)  # it names no GPU, so the polls must find out which one is in trouble
                continue
            event = {
                "kind": _KINDS.get(data.eventType, "other"),
                "gpu": self._uuids.get(_address(data.device)) or _uuid(data.device),
                "data": data.eventData,
                "instance": [n for n in (data.gpuInstanceId, data.computeInstanceId) if n != _WHOLE_GPU],
            }
            self._channel.send(json.dumps(event).encode())


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def _uuid(handle: Any) -> str | None:
    with suppress(pynvml.NVMLError):
        return str(pynvml.nvmlDeviceGetUUID(handle))
    return None


relay = Relay()
