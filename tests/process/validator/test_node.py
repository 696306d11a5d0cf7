"""The checks that only read the host, the operator's files, and the command that `helm test` runs."""

from agent.sim.breakages import apply
from agent.sim.kubelet import StandInKubelet
from tests.process.sharing.support import eventually, finds
from tests.process.validator.looks import CONDITION, outcomes, start


async def test_an_edit_on_the_host_is_noticed_and_its_fix_stays_on_the_node(node, kubelet, api):
    spec = node.path("/etc/cdi/nvidia.json")
    async with start(node, api, cuda=False) as agent:
        await api.reports("Passed", CONDITION)
        apply(node, "stale-spec")
        [finding] = (await finds(agent, "cdi-spec-stale"))["findings"]
        await api.until(lambda: finding["fix"] in api.condition(CONDITION)["message"])
        await api.until(lambda: any(event["reason"] == "CdiSpecStale" for event in api.events))
        spec.unlink()
        await agent.status(lambda report: not report["findings"])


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


async def test_the_operators_files_come_and_go_with_the_driver(make_node):
    node = make_node(gpus=1)
    directory = node.root / "run/nvidia/validations"

    def present():
        return sorted(path.name.removesuffix("-ready") for path in directory.glob("[!.]*"))

    async with StandInKubelet(node.root), start(node, operator_files=True) as agent:
        await outcomes(agent, "passed")
        await eventually(lambda: present() == ["cuda", "driver", "plugin", "toolkit"])
        node.remove_driver()
        await eventually(lambda: not present())
        node.install_driver()
        await eventually(present)
    assert not present()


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
