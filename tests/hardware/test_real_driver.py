"""Read-only checks of this machine's driver, or of the one below GPU_AGENT_HOST_ROOT.

None of them starts `gpu-agent run`, which would write to the host.
"""

import json
import os
import re
import subprocess
import sys

import anyio
import pytest

from agent.cuda.attempt import Attempt, Ending, attempt_kernel
from agent.host.pci import find_cards
from agent.host.tree import Host
from agent.nvml.access import Nvml
from agent.plugins.validator.obstacles import computing_devices
from agent.services.diagnosis.look import diagnose
from agent.services.driver.layouts import TRIPLET
from agent.services.driver.survey import Surveyor
from agent.services.injection.plan import make_plan
from agent.settings.core import Settings

SETTINGS = Settings(host_root=os.environ.get("GPU_AGENT_HOST_ROOT") or None)
HOST = Host(SETTINGS.host)

pytestmark = pytest.mark.skipif(
    not (find_cards(HOST) or HOST.resolve("/dev/nvidiactl")), reason="this machine has no NVIDIA GPU"
)


def output(*command, libraries=None):
    env = os.environ | ({"LD_LIBRARY_PATH": str(libraries)} if libraries else {})
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def snapshot():
    diagnosis = anyio.run(diagnose, SETTINGS)
    assert diagnosis.snapshot.driver, diagnosis.findings
    return diagnosis.snapshot


@pytest.fixture(scope="module")
def plan(snapshot):
    return make_plan(snapshot, snapshot.driver, SETTINGS.injection, {})[0]


@pytest.fixture(scope="module")
def container(plan, tmp_path_factory):
    """The plan's mounts, as links in a scratch directory."""
    root = tmp_path_factory.mktemp("container")
    for mount in plan.mounts:
        if not mount.target.startswith("/nix/store/"):  # whole directories, which a link would open to writes
            link = root / mount.target.lstrip("/")
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(HOST.local(mount.source))
    return root


@pytest.fixture(scope="module")
def libraries(container):
    return container / "usr/lib" / TRIPLET


def test_doctor_finds_no_fault_and_agrees_with_nvidia_smi(container, libraries):
    report = json.loads(output(sys.executable, "-m", "agent", "doctor", "--json"))
    listing = output(container / "usr/bin/nvidia-smi", "-L", libraries=libraries)
    gpus = re.findall(r"(?m)^GPU \d+: (.*) \(UUID: (\S+)\)", listing)
    assert [(gpu["name"], gpu["uuid"]) for gpu in report["gpus"]] == gpus != []
    instances = {
        (device["profile"], device["uuid"]) for gpu in report["gpus"] for device in gpu["mig_devices"]
    }
    assert instances == set(re.findall(r"(?m)^ +MIG (\S+) .*\(UUID: (\S+)\)", listing))


def test_every_source_of_the_plan_exists_with_no_link_on_the_way(plan):
    nodes = [*plan.control_nodes, *(node for device in plan.devices.values() for node in device.nodes)]
    assert plan.control_nodes
    assert all(device.nodes for device in plan.devices.values())
    for source in {*(mount.source for mount in plan.mounts), *(node.host_path for node in nodes)}:
        assert HOST.local(source).resolve(strict=True) == HOST.local(source)


def test_the_plan_has_every_nvidia_library_that_its_libraries_need(libraries):
    missing = {}
    for library in libraries.rglob("*.so*"):
        needed = re.findall(r"\(NEEDED\).*\[(.*)\]", output("readelf", "--dynamic", library.resolve()))
        for name in needed:
            if re.search(r"^lib(cuda|nv)|nvidia", name) and not (libraries / name).exists():
                missing[library.name] = name
    assert not missing


def test_cuda_starts_from_the_plans_libraries(snapshot, libraries):
    program = "import ctypes; print(ctypes.CDLL('libcuda.so.1').cuInit(0), open('/proc/self/maps').read())"
    code, *mapped = output(sys.executable, "-c", program, libraries=libraries).split()
    assert code == "0"
    assert str(HOST.local(snapshot.driver.cuda)) in mapped


async def test_the_validators_kernel_computes_correctly_on_each_idle_device(libraries):
    surveyor, endings = Surveyor(HOST), {}
    nvml = Nvml(surveyor.workers, lambda: surveyor.session)
    try:
        seen = await surveyor.survey(SETTINGS.driver.model_copy(update={"prepare_node": False}))
        for gpu, device in computing_devices(seen.gpus):
            if not await nvml.processes(gpu) and (gpu.mig_enabled or not await nvml.ask(gpu, "compute_mode")):
                endings[device.uuid] = await attempt_kernel(
                    nvml.workers, device.uuid, libraries, 60, nvml.latency
                )
    finally:
        await surveyor.close()
    if not endings:
        pytest.skip("every GPU is in use")
    assert endings == dict.fromkeys(endings, Attempt(Ending.PASSED))
