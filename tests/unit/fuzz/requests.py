"""The parsers of what people and other nodes write: tuning rules, slots, durations, metrics and taints."""

import argparse
import math
from contextlib import suppress
from time import time

from pydantic import ValidationError

from agent.kube import slots
from agent.kubectl.options import request_timeout
from agent.kubectl.usage import parse_usage
from agent.kubectl.workloads import demand_of
from agent.model.taints import compares
from agent.model.tuning import value_in_words
from agent.plugins.tuning.settings import TuningRule
from agent.plugins.tuning.targets import OutOfRangeError, Range, resolve
from tests.unit.fuzz.support import assert_usable, target


@target("300", "80%", "250.5 W", "900-1400", "1215 MHz")
def tuning_value(data, _):
    watts, clocks = Range([100_000, 400_000], 400_000), Range([210, 1215, 1410])
    for key, allowed in (("power_limit", watts), ("core_clock", clocks), ("memory_clock", clocks)):
        with suppress(ValidationError, OutOfRangeError):
            [(setting, given)] = TuningRule(**{key: data.decode(errors="replace")}).given.items()
            value = resolve(setting, given, allowed)
            ends = value if isinstance(value, tuple) else (value, value)
            assert allowed.values[0] <= ends[0] <= ends[1] <= allowed.values[-1]
            assert_usable(value_in_words(value))


@target(f"{int(time())} 1790000000")
def slot_starts(data, _):
    """Any agent's token writes this."""
    lease = {"metadata": {"annotations": {slots._STARTS: data.decode(errors="replace")}}}
    assert all(abs(time() - start) <= 3601 for start in slots._starts(lease, time()))


@target("90", "1h30m", "1.5s", "500ms", "0")
def duration(data, _):
    with suppress(argparse.ArgumentTypeError):
        assert 0 < request_timeout(data.decode(errors="replace")) < 2**31  # a socket takes no more


_POD = 'UUID="GPU-a",gpu="0",namespace="n",pod="p"'


@target(
    f"gpu_agent_pod_devices{{{_POD}}} 1\ngpu_agent_pod_utilization_ratio{{{_POD}}} 0.5\n"
    f"gpu_agent_pod_memory_used_bytes{{{_POD}}} 1e9\n"
    'gpu_agent_device_idle_seconds{UUID="GPU-a",gpu="0"} 30\n'
)
def pod_usage(data, _):
    assert_usable(parse_usage(data.decode(errors="replace")))


@target("device.driver == 'gpu.nvidia.com' && a.type == 'mig' && a.profile == '1g.5gb'")
def cel_selector(data, _):
    spec = {"selectors": [{"cel": {"expression": data.decode(errors="replace")}}]}
    claim = {"metadata": {"name": "c"}, "spec": {"devices": {}}}
    assert_usable(str(demand_of(claim, {"deviceClassName": "own"} | spec, {"spec": spec})))


@target("950", "-1")
def compared_value(data, _):
    value = data.decode(errors="replace")
    if compares(value, "Gt", "7"):
        assert value.isascii()
        assert 7 < float(value) < math.inf
