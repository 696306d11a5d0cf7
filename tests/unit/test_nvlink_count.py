"""A count that stops short would pass for links that have gone down."""

import pynvml
import pytest

from agent.nvml.queries.links import nvlinks_up


@pytest.mark.parametrize(
    ("code", "up"),
    [
        (pynvml.NVML_ERROR_INVALID_ARGUMENT, [0, 1]),
        (pynvml.NVML_ERROR_NOT_SUPPORTED, [0, 1, 3]),
        (pynvml.NVML_ERROR_UNKNOWN, None),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, None),
    ],
)
def test_an_error_at_the_third_link_is_the_end_a_gap_or_no_count_at_all(monkeypatch, code, up):
    def state(_handle, link):
        if link == 2 or link > 3:
            raise pynvml.NVMLError(code if link == 2 else pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return 1

    monkeypatch.setattr(pynvml, "nvmlDeviceGetNvLinkState", state)
    assert nvlinks_up(None) == up
