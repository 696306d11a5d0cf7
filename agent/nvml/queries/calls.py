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
