"""No release, reset or interruption lets a GPU be offered before its first CUDA check."""

import os
import signal

from agent.model.controls import RELEASE_LABEL
from agent.sim.kubelet import GPU, StandInKubelet
from tests.process.sharing.support import eventually, holders
from tests.process.validator.looks import child_of, ever_healthy, kernels, outcomes, start


async def test_a_gpu_is_checked_under_a_new_driver_before_it_is_offered(make_node, api):
    node = make_node(gpus=2)
    process = node.add_process(0)
    async with StandInKubelet(node.root) as kubelet, start(node, api) as agent:
        await outcomes(agent, "skipped", "passed")
        await kubelet.offered(2)
        api.set_labels({RELEASE_LABEL: "true"})
        await api.labelled({"gpu-node-agent/driver": "released"})
        await kubelet.offered(0)
        node.remove_process(process)
        await holders(agent)  # so the holders have been read under the release, as in any real upgrade
        del kubelet.resources[GPU].lists[:-1]
        node.install_driver("570.133.20")
        node.miscompute(1)
        api.set_labels({RELEASE_LABEL: None})
        await outcomes(agent, "passed", "failed")
        assert node.gpus[1].uuid not in ever_healthy(kubelet)


async def test_one_gpus_reset_does_not_spare_another_its_first_check(make_node, api):
    node = make_node(gpus=2)
    node.hang(1, "cuCtxSynchronize")
    node.hang(0, "gpuSimResetGpu")
    async with StandInKubelet(node.root) as kubelet, start(node, api) as agent:
        await eventually(lambda: (pid := child_of(node)) and pid in node.clients(1))
        api.set_annotations({"gpu-node-agent/reset": "0"})
        await agent.status(lambda seen: "the driver is not in use" in kernels(seen)[1]["reason"])
        report = await agent.status()
        node.clear_faults()
        assert report["resources"][GPU]["devices"][1]["withheld"] == ["cuda-check-pending"]
        assert node.gpus[1].uuid not in ever_healthy(kubelet)


async def test_an_error_after_an_interrupted_check_does_not_put_the_gpu_on_offer(make_node):
    node = make_node(gpus=1)
    node.hang(0, "cuCtxSynchronize")
    async with StandInKubelet(node.root) as kubelet, start(node) as agent:
        child = await eventually(lambda: (pid := child_of(node)) in node.clients(0) and pid)
        node.fail("cuInit", "SYSTEM_NOT_READY", 0)
        os.kill(child, signal.SIGKILL)  # as a MIG change on any GPU does
        await outcomes(agent, "failed")
        assert ever_healthy(kubelet) == set()


async def test_a_restart_after_an_interrupted_check_does_not_put_the_gpu_on_offer(make_node):
    node = make_node(gpus=1)
    node.hang(0, "cuCtxSynchronize")
    async with StandInKubelet(node.root) as kubelet:
        async with start(node) as agent:
            child = await eventually(lambda: (pid := child_of(node)) in node.clients(0) and pid)
            os.kill(child, signal.SIGKILL)
            await outcomes(agent, "skipped")
        node.clear_faults()
        node.miscompute(0)
        async with start(node) as agent:
            await outcomes(agent, "failed")
            assert ever_healthy(kubelet) == set()
