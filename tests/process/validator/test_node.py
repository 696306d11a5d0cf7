"""The checks that only read the host, the operator's files, and the command that `helm test` runs."""

import subprocess

import pytest

from agent.sim.kubelet import StandInKubelet
from tests.process.sharing.support import eventually, finds
from tests.process.validator.looks import CONDITION, outcomes, start


async def test_a_missing_source_withholds_the_gpus_until_it_is_back(node, kubelet, api):
    link = node.root / "var/lib/gpu-node-agent/mounts/v1/libcuda.so.1"
    async with start(node, api, cuda=False) as agent:
        assert "The CUDA check was skipped." in (await api.reports("Passed", CONDITION))["message"]
        link.unlink()
        link.mkdir()
        (link / "in-the-way").touch()  # so that the agent cannot mend it
        (link.parent / "libnvidia-ml.so.1").unlink()
        await finds(agent, "source-missing", "/var/lib/gpu-node-agent/mounts/v1/libnvidia-ml.so.1 is missing")
        await kubelet.offered(0)
        assert "Fix: Find out" in (await api.reports("SourceMissing", CONDITION))["message"]

        (link / "in-the-way").unlink()
        node.install_driver("570.133.20")
        await kubelet.offered(4)
        await api.reports("Passed", CONDITION)


@pytest.mark.parametrize(
    ("platform", "roots"),
    [
        ("ubuntu", "true / /host / /host"),
        ("driver-container", "false /run/nvidia/driver /driver-root /run/nvidia/driver /driver-root"),
    ],
)
async def test_the_operators_files_come_and_go_with_the_driver(make_node, platform, roots):
    node = make_node(gpus=1, platform=platform)
    directory = node.root / "run/nvidia/validations"

    def present():
        return sorted(path.name.removesuffix("-ready") for path in directory.glob("[!.]*"))

    async with StandInKubelet(node.root), start(node, operator_files=True) as agent:
        await outcomes(agent, "passed")
        await eventually(lambda: present() == ["cuda", "driver", "plugin", "toolkit"])
        variables = (
            "$IS_HOST_DRIVER $NVIDIA_DRIVER_ROOT $DRIVER_ROOT_CTR_PATH $NVIDIA_DEV_ROOT $DEV_ROOT_CTR_PATH"
        )
        assert sourced(directory / "driver-ready", variables) == roots
        if platform == "ubuntu":
            node.remove_driver()
            await eventually(lambda: not present())
    assert not present()


def sourced(file, words):
    return subprocess.check_output(["sh", "-c", f'. "$0"; echo {words}', file], text=True).strip()


def test_the_validate_command_runs_on_each_visible_device(make_node, gpu_agent):
    node = make_node(gpus=3, model="t4")
    env = {"LD_LIBRARY_PATH": str(node.path(node.library_dir)), "CUDA_VISIBLE_DEVICES": "0,1"}
    node.miscompute(2)
    done = gpu_agent("validate", env=env)
    assert (done.returncode, done.stdout.count("(Tesla T4) ran the kernel correctly")) == (0, 2)

    done = gpu_agent("validate", env=env | {"CUDA_VISIBLE_DEVICES": "2"})
    assert (done.returncode, "1 of 64 numbers wrong" in done.stderr) == (1, True)
    done = gpu_agent("validate", env=env | {"CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, "CUDA_ERROR_NO_DEVICE" in done.stderr) == (1, True)
