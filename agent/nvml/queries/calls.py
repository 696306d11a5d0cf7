"""Which of NVML's errors matter."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pynvml

# With these, the GPU itself is in trouble. Any other error concerns one query only.
_GPU_IS_UNUSABLE = frozenset(
    {
        pynvml.NVML_ERROR_GPU_IS_LOST,
        pynvml.NVML_ERROR_RESET_REQUIRED,
        pynvml.NVML_ERROR_INSUFFICIENT_POWER,
        pynvml.NVML_ERROR_IRQ_ISSUE,
        pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
    }
)
UNSUPPORTED = frozenset({pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND})


def describe(error: Any) -> str:
    text = "an unknown error"
    with suppress(pynvml.NVMLError):  # the library itself may have no text for it
        text = str(error)
    return f"{text} (NVML error {error.value})"


def optional(query: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _GPU_IS_UNUSABLE:
            raise
    except (pynvml.NVMLLibraryMismatchError, UnicodeError):
        pass
    return None


def unless(expected: frozenset[int], query: Callable[..., Any], *arguments: Any) -> Any:
    """For answers that must not be guessed: a split GPU that is offered whole would get two owners."""
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value not in expected:
            raise
    return None


# By NVML_VALUE_TYPE.
_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")


def fields(handle: Any, ids: list[Any]) -> list[Any]:
    """Field values in one call. Each has its own return code, and is None unless that is success."""
    values = optional(pynvml.nvmlDeviceGetFieldValues, handle, ids) if ids else ()
    if values is None:
        return [None] * len(ids)
    return [
        getattr(value.value, _VALUE_MEMBERS[value.valueType])
        if value.nvmlReturn == pynvml.NVML_SUCCESS and value.valueType < len(_VALUE_MEMBERS)
        else None
        for value in values
    ]
