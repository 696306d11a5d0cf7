"""The test kernel: what it finds, and whom it stays away from."""

import json
import os
import signal

from agent.model.controls import DEPLOY, RELEASE_LABEL
from agent.sim.demo.capabilities import stand_in_for_capability_nodes
from agent.sim.demo.process import AgentProcess
from agent.sim.kubelet import GPU, StandInKubelet
from tests.process.sharing.support import eventually
from tests.process.validator.looks import CONDITION, child_of, kernels, outcomes, start

# Each fsync notes its thread in `calls`, and then waits for as long as `stalled` exists.
_STALLED_DISK = """
import os, pathlib, threading, time
here = pathlib.Path(__file__).parent
def fsync(_):
    with open(here / "calls", "a") as calls:
        print(threading.current_thread().name, file=calls)
    while (here / "stalled").exists():
        time.sleep(0.02)
os.fsync = fsync
"""


async def test_each_kind_of_failure_withholds_its_own_gpu_and_is_told_everywhere(make_node, api, gpu_agent):
    node = make_node(gpus=5)
    uuids = [gpu.uuid for gpu in node.gpus]
    node.fail("cuInit", "SYSTEM_NOT_READY", 0)
    node.miscompute(1)
    node.crash(2, "cuLaunchKernel")
    node.fail("cuModuleLoadData", "JIT_COMPILER_NOT_FOUND", 3)
    async with StandInKubelet(node.root) as kubelet:
        async with start(node, api) as agent:
            reasons = await outcomes(agent, "failed", "failed", "failed", "skipped", "passed")
            assert reasons[0] == "CUDA fails on GPU 0: cuInit returns 802 (CUDA_ERROR_SYSTEM_NOT_READY)."
            assert reasons[1] == "GPU 1 computes wrongly: a test kernel got 1 of 64 numbers wrong."
            assert "crashed (Segmentation fault)" in reasons[2]
            assert "PTX compiler is missing" in reasons[3]
            assert await kubelet.offered(2) == uuids[3:]

            condition = await api.reports("CudaWrongResult", CONDITION)
            assert condition["status"] == "False"
            assert "Fix: Reset the GPU" in condition["message"]
            await api.until(lambda: any("Start nvidia-fabricmanager" in e["message"] for e in api.events))
            scrape = await agent.metrics()
            failed = scrape.find("gpu_agent_validation", check="cuda", outcome="failed")
            assert [series.labels["device"] for series in failed] == uuids[:3]
            assert scrape.values("gpu_agent_findings", code="cuda-wrong-result", device=uuids[1]) == [1]
            shown = " ".join(gpu_agent("status", "--url", await agent.url()).stdout.split())
            assert "cuda 3 skipped It cannot be tried" in shown

        doctor = json.loads(gpu_agent("doctor", "--json", root=node.root).stdout)
        assert {finding["device"] for finding in doctor["findings"]} == set(uuids[:3])
        assert [check["outcome"] for check in kernels(doctor)] == [*["failed"] * 3, "skipped", "passed"]

        node.clear_faults()
        async with start(node, api) as agent:
            await kubelet.offered(5)
            first = kubelet.resources[GPU].lists[0].devices
            assert [device.id for device in first if device.health == "Healthy"] == uuids[3:]
            await outcomes(agent, *["passed"] * 5)
            assert "CUDA ran on 5 of 5" in (await api.reports("Passed", CONDITION))["message"]
            # The GPU that had passed is not run again, and the one that computed wrongly is run three times.
            assert (await agent.metrics()).values("gpu_agent_validation_duration_seconds_count") == [6]


async def test_a_hang_ends_at_the_deadline_and_its_gpu_was_never_on_offer(make_node, api):
    node = make_node(gpus=1)
    node.hang(0, "cuCtxSynchronize")
    async with StandInKubelet(node.root) as kubelet, start(node, api, cuda_timeout=0.5) as agent:
        assert "did not finish within 0.5 s" in (await outcomes(agent, "failed"))[0]
        await kubelet.offered(0)
        assert {each.devices[0].health for each in kubelet.resources[GPU].lists} == {"Unhealthy"}

        api.set_labels({f"{DEPLOY}operator-validator": "false"})
        await agent.logged(code="plugin-paused")
        await eventually(lambda: not child_of(node))
        assert not kubelet.healthy()


async def test_gpus_in_use_are_skipped_until_they_are_free(make_node):
    node = make_node(gpus=5)
    rule = {"name": "gpu", "replicas": 2, "devices": ["4"]}
    config = node.root / "config.json"
    config.write_text(json.dumps({"version": "v1", "sharing": {"mps": {"resources": [rule]}}}))
    process = node.add_process(1, name="trainer")
    node.set_compute_mode(2, "exclusive_process")
    for index in range(5):
        node.crash(index, "cuInit")  # so that any touch would show
    async with StandInKubelet(node.root) as kubelet:
        async with start(node, None, f"--config-file={config}", cuda=False):
            await kubelet.offered(4)
            pod = await kubelet.admit(1, ids=[node.gpus[0].uuid], pod="job")
        async with start(node, None, "--set=exclude=3", f"--config-file={config}") as agent:
            await agent.logged(message="CUDA check skipped")
            reasons = await outcomes(agent, *["skipped"] * 5)
            expected = ("pod default/job", "(trainer)", "compute mode", "withheld: excluded", "MPS")
            assert all(word in reason for word, reason in zip(expected, reasons, strict=True)), reasons
            assert not (await agent.metrics()).values("gpu_agent_validation_duration_seconds_count")

            node.clear_faults()
            node.remove_process(process)
            kubelet.force_delete(pod)
            kubelet.end(pod)
            await outcomes(agent, "passed", "passed", "skipped", "skipped", "skipped")


async def test_the_check_is_no_holder_and_gives_way_to_a_pod_and_a_release(make_node, api):
    node = make_node(gpus=2)
    node.hang(None, "cuCtxSynchronize")
    async with StandInKubelet(node.root) as kubelet, start(node, api, withhold=False) as agent:
        await kubelet.offered(2)
        await eventually(lambda: child_of(node))
        await kubelet.admit(1, ids=[node.gpus[0].uuid], pod="first")
        await outcomes(agent, "skipped", "pending")
        # The kubelet's checkpoint can tell of the pod before anything tells its name.
        await agent.status(lambda seen: "held by pod default/first" in kernels(seen)[0]["reason"])

        await eventually(lambda: (pid := child_of(node)) and pid in node.clients(1))
        await kubelet.admit(1, ids=[node.gpus[0].uuid], pod="second", container="other")
        report = await agent.status(lambda seen: any("second" in h["holder"] for h in seen["holders"]))
        assert not [holder for holder in report["holders"] if "pid" in holder]

        api.set_labels({RELEASE_LABEL: "true"})
        await api.labelled({"gpu-node-agent/driver": "released"})
        assert node.clients() == []
        api.set_labels({RELEASE_LABEL: None})
        await eventually(lambda: child_of(node))
        assert not agent.events(code="cuda-failed")


async def test_a_check_that_keeps_killing_the_agent_is_given_up(make_node):
    node = make_node(gpus=1)
    node.hang(0, "cuInit")
    for _ in range(2):
        async with start(node) as agent:
            await eventually(lambda: child_of(node))
            await agent.stop(signal.SIGKILL)
        await eventually(lambda: not node.clients())
    async with start(node) as agent:
        assert "killed twice" in (await agent.status(kernels))["checks"][-1]["reason"]
        node.clear_faults()
        node.install_driver("570.133.20")
        await outcomes(agent, "passed")


async def test_a_mig_change_goes_ahead_and_each_new_device_is_checked(make_node, api):
    node = make_node(gpus=1, mig={0: ["7g.40gb"]})
    stand_in_for_capability_nodes(node)
    node.hang(0, "cuCtxSynchronize")
    async with StandInKubelet(node.root), start(node, api, "--mig-strategy=mixed") as agent:
        hung = await eventually(lambda: child_of(node))
        api.set_labels({"nvidia.com/mig.config": "all-3g.20gb"})
        await api.labelled({"nvidia.com/mig.config.state": "success"})
        assert hung not in node.clients()
        node.clear_faults()
        await outcomes(agent, "passed", "passed")
        checked = [check["device"] for check in kernels(await agent.status())]
        assert checked == [device.uuid for device in node.gpus[0].mig]


async def test_a_new_driver_is_checked_again_and_a_failure_can_be_only_reported(make_node):
    node = make_node(gpus=1)
    async with StandInKubelet(node.root) as kubelet, start(node, withhold=False) as agent:
        await outcomes(agent, "passed")
        node.miscompute(0)
        node.install_driver("570.133.20")
        await outcomes(agent, "failed")
        await agent.status(lambda report: report["resources"][GPU]["available"] == 1)
        await kubelet.offered(1)


async def test_the_agent_answers_while_its_disk_stalls_and_checks_the_gpus_afterwards(
    make_node, tmp_path_factory
):
    node, site = make_node(gpus=2), tmp_path_factory.mktemp("site")
    (site / "sitecustomize.py").write_text(_STALLED_DISK)
    (site / "stalled").touch()
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    async with AgentProcess(node.root, env={"PYTHONPATH": path}) as agent:
        await eventually((site / "calls").exists)
        await outcomes(agent, "pending", "pending")
        (site / "stalled").unlink()
        await outcomes(agent, "passed", "passed")
    assert "MainThread" not in (site / "calls").read_text()


async def test_results_that_began_between_two_modules_end_with_the_second(make_node, api):
    node = make_node(gpus=1)
    stored = node.path("/var/lib/gpu-node-agent/validation.json")
    async with start(node, api) as agent:
        await outcomes(agent, "passed")
    document = json.loads(stored.read_text())
    document["data"]["epoch"]["module"] = None
    for path in node.root.glob("**/gpu-node-agent/validation.json"):
        path.write_text(json.dumps(document))
    async with start(node, api):
        await eventually(lambda: json.loads(stored.read_text())["data"]["epoch"]["module"])
    node.load_module()
    node.miscompute(0)
    async with start(node, api) as agent:
        await outcomes(agent, "failed")
