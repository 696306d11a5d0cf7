"""Handles. Each spells out what it names, so it outlives the daemon but not its MIG instance."""

from dataclasses import dataclass
from typing import ClassVar, Self

from agent.sim.nvml.codes import Code, NvmlError
from agent.sim.state import Gpu, MigDevice, State

NO_INSTANCE = 0xFFFFFFFF, 0xFFFFFFFF  # In place of the ids of a GPU instance and its compute instance.


@dataclass(frozen=True)
class Device:
    """A whole GPU, or one of its MIG devices."""

    gpu: Gpu
    mig: MigDevice | None = None

    @property
    def handle(self) -> int:
        return _handle(_DEVICE, self.gpu, self.mig)

    @classmethod
    def named_by(cls, handle: int, state: State) -> Self:
        return cls(*_find(_DEVICE, handle, state))


@dataclass(frozen=True)
class _Instance:
    KIND: ClassVar[int]
    gpu: Gpu
    mig: MigDevice

    @property
    def handle(self) -> int:
        return _handle(self.KIND, self.gpu, self.mig)

    @classmethod
    def named_by(cls, handle: int, state: State) -> Self:
        gpu, mig = _find(cls.KIND, handle, state)
        if mig is None:
            raise NvmlError(Code.INVALID_ARGUMENT)
        return cls(gpu, mig)


# The top byte. It puts every handle outside the address space, where Go's collector ignores it.
_DEVICE = 0x51
EVENT_SET = 0x54
GPM_SAMPLE = 0x55


class GpuInstance(_Instance):
    KIND = 0x52


class ComputeInstance(_Instance):
    KIND = 0x53


def _handle(kind: int, gpu: Gpu, mig: MigDevice | None) -> int:
    return kind << 56 | gpu.index << 48 | (int(mig.uuid[-10:], 16) << 8 if mig else 0)


def _find(kind: int, handle: int, state: State) -> tuple[Gpu, MigDevice | None]:
    if (index := handle >> 48 & 0xFF) < len(state.gpus):
        gpu = state.gpus[index]
        for mig in (None, *(gpu.mig or ())):
            if _handle(kind, gpu, mig) == handle:
                return gpu, mig
    raise NvmlError(Code.INVALID_ARGUMENT)
