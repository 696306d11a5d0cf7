"""Preparing and unpreparing."""

import asyncio
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest

from agent.kubelet.dra import Registration
from agent.kubelet.sockets import serve
from agent.kubelet.wire import cri_pb2
from agent.model.assignments import DRA_DRIVER
from agent.model.controls import RELEASE_LABEL
from agent.sim.cluster.pods import Pods
from tests.process.dra.rig import ALONE, ALPHA, gpu_config, mps, time_slice
from tests.process.safety.test_not_knowing import dead_file_system, needs_mounts
from tests.process.sharing.support import eventually, finds
from tests.process.stand_in_runtime import CONTAINERD, containerd, runtime
from tests.process.validator.looks import child_of, outcomes


async def test_a_claim_gets_its_gpu_and_nobody_else_does(rig):
    await rig.start(ALONE)
    name = rig.names[1]
    claim = await rig.prepared({"device": name, "request": "big/fallback"}, name="mine", pods=["a", "b"])
    [device] = claim.answer.devices
    assert (device.request_names, device.pool_name, device.device_name) == (["big"], rig.api.name, name)
    assert {path for path in rig.edits(claim.answer)[1] if "/dri/" not in path} == {f"/dev/nvidia{name[4:]}"}
    assert await rig.prepare(claim) == claim.answer
    await rig.holders("pod default/a", "pod default/b")
    scrape = await rig.agent.metrics(lambda scrape: 'dra_claim_name="mine"' in scrape.text)
    assert 'device_type="gpu"} 1' in scrape.text

    assert "held by claim default/mine" in await rig.refused(name)
    monitor = await rig.prepared(*rig.names, admin=True, configs=[mps()])
    assert not rig.node.mps_daemons()
    await rig.end(claim)
    await rig.holders()
    await rig.end(await rig.prepared(name), monitor)
    assert await rig.kubelet.dra.unprepare(claim) == [""]
    assert not rig.records()


async def test_a_claim_is_not_prepared_before_a_check_has_left_its_gpu(rig):
    await rig.start(ALONE, "--set=validator.cuda=true")
    await rig.offers(rig.names)
    await outcomes(rig.agent, "passed", "passed")
    rig.node.hang(None, "cuMemcpyPeerAsync")  # so the claim takes the peer of the GPU that is checked
    rig.api.set_annotations({"gpu-node-agent/check": "0"})
    child = await eventually(lambda: (pid := child_of(rig.node)) in rig.node.clients(1) and pid)
    await rig.prepared(rig.names[1])
    assert child not in rig.node.clients()
    await rig.agent.logged(message="Active checks passed")


@needs_mounts
async def test_a_claim_that_meets_a_failing_disk_names_the_path_and_is_served_afterwards(rig):
    await rig.start(ALONE)
    first, second = await rig.prepared(rig.names[0]), rig.api.dra.add_claim(rig.names[1])
    with dead_file_system(rig.node.path("/var/run/cdi"), hangs=False):
        [answer] = await rig.kubelet.dra.prepare(second)
        assert "cannot use the node's files" in answer.error
        assert "/run/cdi" in answer.error
        [ended] = await rig.kubelet.dra.unprepare(first)
        assert "gpu-node-agent failed" not in ended
    await rig.prepare(second)
    await rig.end(first, second)
    assert not rig.specs()


async def test_a_bad_claim_fails_alone_and_says_why(rig):
    await rig.start(ALONE)
    add, name = rig.api.dra.add_claim, rig.names[0]
    bad = {
        "unknown device 'gpu-99'": add("gpu-99"),
        "has no device of gpu.nvidia.com": add(),
        "has been made anew": replace(add(name), uid="0123-abcd"),
        "valid namespace, name and UID": replace(add(name), uid="../../etc/x"),
        "parameters.colour is not a known field": add(name, configs=[{"kind": "GpuConfig", "colour": 1}]),
        "interval should be 'Default', 'Short'": add(name, configs=[time_slice("Soon")]),
        "Percentage should be less than or equal to 100": add(
            name, configs=[mps(defaultActiveThreadPercentage=101)]
        ),
        "Limit should be a quantity": add(name, configs=[mps(defaultPinnedDeviceMemoryLimit="lots")]),
        "names '7', which is neither": add(
            name, configs=[mps(defaultPerDevicePinnedMemoryLimit={"7": "1Gi"})]
        ),
        "block of the other one": add(name, configs=[gpu_config(strategy="TimeSlicing", mpsConfig={})]),
        "not a VfioDeviceConfig": add(name, configs=[{"kind": "VfioDeviceConfig", "requests": ["gpu"]}]),
        "takes a GpuConfig": add(
            {"device": name, "request": "r"}, configs=[mps("MigDeviceConfig", requests=["r"])]
        ),
    }
    good = add(
        rig.names[1],
        {"device": "nic-0", "driver": "net.example.com"},
        configs=[{"driver": "net.example.com"}],
    )
    *answers, last = await rig.kubelet.dra.prepare(*bad.values(), good)
    for words, answer in zip(bad, answers, strict=True):
        assert words in answer.error
    assert (last.error, [device.device_name for device in last.devices]) == ("", rig.names[1:])
    await rig.prepared(name)


async def test_a_runtime_with_cdi_off_fails_the_claim(rig):
    async with containerd(rig.node.root, "v1.7.20", enableCDI=False):
        await rig.start(ALONE)
        await rig.api.reports("DraNeedsCdi")
        assert "enable_cdi = true" in await rig.refused(rig.names[0])


async def test_time_slices_and_mps_are_set_for_a_claim_and_undone(make_rig):
    rig = await make_rig(gpus=3, driver="570.133.20")
    await rig.start(ALONE)
    limits = mps(
        requests=["pair"],
        defaultActiveThreadPercentage=50,
        defaultPinnedDeviceMemoryLimit="10Gi",
        defaultPerDevicePinnedMemoryLimit={"1": "2Gi"},
        multiUser=True,
    )
    configs = [time_slice("Long"), time_slice("Short", source="FromClass"), limits]
    pair = [{"device": name, "request": "pair"} for name in rig.names[1:]]
    claim = await rig.prepared(rig.names[0], *pair, configs=configs)
    assert [(gpu.time_slice, gpu.compute_mode) for gpu in rig.node.gpus] == [(3, 0), (0, 3), (0, 3)]
    [daemon] = rig.node.mps_daemons()
    assert (daemon.devices, daemon.thread_percentage) == (sorted(rig.uuids[1:]), 50)
    assert (daemon.memory_limits_mib, daemon.multi_user) == ({0: 10240, 1: 2048}, True)
    assert rig.edits(claim.answer)[0]["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] == "0=10240M,1=2048M"

    await rig.kill()
    await rig.start_again()
    assert await rig.prepare(claim) == claim.answer
    assert [found.pid for found in rig.node.mps_daemons()] == [daemon.pid]
    await rig.end(claim)
    assert [(gpu.time_slice, gpu.compute_mode) for gpu in rig.node.gpus] == [(0, 0)] * 3
    assert (rig.node.mps_daemons(), list(rig.specs())) == ([], [])
    assert len(rig.slice_writes()) == 1


async def test_claims_share_a_gpu_by_memory(make_rig):
    rig = await make_rig(gates=ALPHA)
    await rig.start(ALONE, "--set=dra.shareMemory=true")
    name = rig.names[0]
    device = await rig.lists(name)
    assert device["allowMultipleAllocations"]
    assert device["capacity"]["memory"]["requestPolicy"]["default"] == "40Gi"
    small = await rig.prepared(name, consumes={"memory": "4Gi"}, configs=[mps()])
    large = await rig.prepared(
        name, consumes={"memory": "30Gi"}, configs=[mps(defaultPinnedDeviceMemoryLimit="35Gi")]
    )
    limits = [rig.edits(claim.answer)[0]["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] for claim in (small, large)]
    assert limits == ["0=4096M", "0=30720M"]
    assert small.answer.devices[0].share_id != large.answer.devices[0].share_id
    assert "through MPS" in await rig.refused(name, consumes={"memory": "1Gi"})
    [daemon] = rig.node.mps_daemons()
    await rig.end(small)
    assert rig.node.mps_daemons() == [daemon]
    await rig.end(large)
    for _ in range(2):
        await rig.prepared(name, consumes={"memory": "20Gi"})


async def test_a_claim_keeps_its_daemon_while_its_gpu_does_not_answer(rig):
    await rig.start(ALONE)
    await rig.offers(rig.names)
    await rig.prepared(rig.names[0], pods=["a"], configs=[mps()])
    [daemon] = rig.node.mps_daemons()
    await rig.kill()
    rig.node.fail("nvmlDeviceGetUUID", "UNKNOWN", 0)
    await rig.start_again()
    await rig.offers(rig.names[1:])
    await rig.prepared(rig.names[1], configs=[mps()])  # so the daemons have been brought to their goals
    assert daemon.pid in [each.pid for each in rig.node.mps_daemons()]


@pytest.mark.parametrize("label", [{RELEASE_LABEL: "true"}, {"nvidia.com/gpu.deploy.dra-driver": "false"}])
async def test_pods_can_end_while_paused(rig, label):
    await rig.start(ALONE)
    await rig.offers(rig.names)
    claim = await rig.prepared(rig.names[0], configs=[time_slice("Long")])
    rig.api.set_labels(label)
    await rig.offers([])
    assert next(iter(label)) in await rig.refused(rig.names[1])
    await rig.end(claim)
    rig.api.set_labels(dict.fromkeys(label))
    await rig.offers(rig.names)
    await eventually(lambda: rig.node.gpus[0].time_slice == 0)


async def test_a_prepared_claim_needs_no_api_server_and_a_stale_one_is_swept(rig):
    await rig.start(ALONE)
    kept, forgotten, forced = [await rig.prepared(name) for name in rig.names] + [
        rig.api.dra.add_claim(rig.names[0])
    ]
    rig.api.go_down()
    assert await rig.prepare(kept) == kept.answer
    assert "cannot be read" in (await rig.kubelet.dra.prepare(forced))[0].error
    rig.api.come_back()

    # Force-deleted: the claim is gone, and its pod still runs.
    rig.api.dra.delete_claim(kept)
    assert f"held by claim default/{kept.name}" in (await rig.kubelet.dra.prepare(forced))[0].error
    del rig.kubelet.dra.prepared[kept.uid]
    await rig.prepare(forced)

    await rig.kill()
    rig.api.dra.delete_claim(forgotten)
    del rig.kubelet.dra.prepared[forgotten.uid]
    await rig.start_again()
    await eventually(lambda: [path.stem for path in rig.records()] == [forced.uid])


async def test_a_record_of_version_1_opens(rig):
    claim = rig.api.dra.add_claim(rig.names[0], name="old")
    device = {
        "request": "gpu",
        "name": rig.names[0],
        "gpu": rig.uuids[0],
        "uuid": rig.uuids[0],
        "place": None,
    }
    data = {"uid": claim.uid, "namespace": "default", "name": "old", "devices": [device], "boot": "earlier"}
    (directory := rig.node.path("/var/lib/gpu-node-agent/claims")).mkdir(parents=True)
    (directory / f"{claim.uid}.json").write_text(json.dumps({"version": 1, "data": data}))
    rig.api.go_down()
    await rig.start(ALONE)
    await rig.holders("claim default/old")


async def test_it_waits_for_nvidias_driver_and_takes_over_its_claims(rig):
    claim = rig.api.dra.add_claim(rig.names[0], pods=["theirs"], configs=[mps()])
    rig.kubelet.dra.prepared[claim.uid] = claim
    (spec := rig.node.path(f"/run/cdi/k8s.gpu.nvidia.com-claim_{claim.uid}.yaml")).parent.mkdir(parents=True)
    spec.write_text("kind: k8s.gpu.nvidia.com/claim")
    rival = rig.kubelet.dra.registry / "gpu.nvidia.com-reg.sock"
    nvidias = Registration(DRA_DRIVER, "/var/lib/kubelet/plugins/gpu.nvidia.com/dra.sock", print)
    async with serve(rival, nvidias):
        await rig.start(ALONE, "--set=kubelet.takeoverDelay=0", registers=False)
        await rig.api.reports("DraTaken")
        await rig.holders("pod default/theirs")
        assert not rig.slice_writes()
    await rig.offers(rig.names)
    await eventually(rig.records)
    await rig.kubelet.until(
        lambda: rig.kubelet.dra.plugin and "gpu-node-agent" in rig.kubelet.dra.plugin.endpoint
    )
    assert "held by claim" in await rig.refused(rig.names[0])
    [device] = (await rig.prepare(claim)).devices
    assert device.cdi_device_ids == [f"k8s.gpu.nvidia.com/claim={claim.uid}-{rig.names[0]}"]
    assert (spec.read_text(), rig.node.mps_daemons()) == ("kind: k8s.gpu.nvidia.com/claim", [])
    await rig.end(claim)
    assert not spec.exists()

    async with serve(rival, nvidias):
        await finds(rig.agent, "dra-taken")
        await eventually(lambda: list(rival.parent.iterdir()) == [rival])


async def test_a_time_slice_that_cannot_be_set_fails_only_its_claim(rig):
    rig.node.path("/usr/bin/nvidia-smi").unlink()
    await rig.start(ALONE)
    assert "no nvidia-smi" in await rig.refused(rig.names[0], configs=[time_slice("Long")])
    await rig.prepared(rig.names[0])
    assert not rig.agent.events(code="claim-leftover")


async def test_a_claims_spec_follows_the_driver(rig):
    await rig.start(ALONE)
    await rig.prepared(rig.names[0])
    rig.api.set_labels({RELEASE_LABEL: "true"})
    await finds(rig.agent, "driver-released")
    rig.node.unload_module()
    rig.node.install_driver("570.133.20")
    rig.api.set_labels({RELEASE_LABEL: None})
    await eventually(lambda: "libcuda.so.570.133.20" in str(rig.specs()))


async def test_an_agent_that_has_waited_knows_what_its_predecessor_prepared_meanwhile(rig):
    await rig.start(ALONE)
    first = rig.agent
    await rig.start(ALONE, registers=False)
    await rig.agent.status(lambda report: report["reason"] == "agent-lock-held")
    claim = await rig.prepared(rig.names[0], pods=["late"])
    await first.stop()
    await rig.kubelet.dra.registered(2)
    await rig.holders("pod default/late")
    assert not [line for line in rig.agent.lines if "Learned of a claim" in line]
    await rig.end(claim)
    assert rig.records() == []


async def test_the_driver_is_not_released_while_the_agents_nvidia_smi_runs(rig):
    def codes(report):
        return {finding["code"]: finding["message"] for finding in report["findings"]}

    await rig.start(ALONE)
    await rig.offers(rig.names)
    rig.node.hang(call="gpuSimSetTimeSlice")
    claim = rig.api.dra.add_claim(rig.names[0], configs=[time_slice("Long")])
    preparing = asyncio.create_task(rig.kubelet.dra.prepare(claim))
    await eventually(lambda: "nvidia-smi" in " ".join(map(_command, rig.node.clients())))
    rig.api.set_labels({"gpu-node-agent/release-driver": "true"})
    report = await rig.agent.status(
        lambda report: {"driver-released", "driver-still-held"} & codes(report).keys()
    )
    assert "nvidia-smi" in codes(report)["driver-still-held"]
    rig.node.clear_faults()
    await rig.agent.status(lambda report: "driver-released" in codes(report))
    rig.node.unload_module()
    await preparing


def _command(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_text()
    return ""


@needs_mounts
async def test_a_spec_that_cannot_be_removed_goes_later_unless_its_claim_is_back(rig):
    await rig.start(ALONE)
    await rig.offers(rig.names)
    back, ended = [await rig.prepared(name) for name in rig.names]
    with dead_file_system(rig.node.path("/run/cdi"), hangs=False):
        assert await rig.kubelet.dra.unprepare(back, ended) == ["", ""]
    await rig.prepare(back)
    await eventually(lambda: all(ended.uid not in name for name in rig.specs()))
    assert [back.uid in name for name in rig.specs()] == [True]


async def test_a_claim_that_is_prepared_anew_is_not_taken_for_its_stale_record(rig, monkeypatch):
    async def list_late(self, stream):
        await may_answer.wait()
        await list_pods(self, stream)

    may_answer, list_pods = asyncio.Event(), Pods.List
    may_answer.set()
    monkeypatch.setattr(Pods, "List", list_late)
    await rig.kubelet.stop()
    await rig.kubelet.start()
    await rig.start(ALONE)
    await rig.offers(rig.names)
    await rig.prepare(moved := rig.api.dra.add_claim(rig.names[0]))
    del rig.kubelet.dra.prepared[moved.uid]
    moved, successor = rig.api.dra.allocate_anew(moved, rig.names[1]), rig.api.dra.add_claim(rig.names[0])

    may_answer.clear()
    call = asyncio.create_task(rig.kubelet.dra.prepare(successor, moved))
    await eventually(lambda: f"{moved.uid}-{rig.names[1]}" in str(rig.specs()))
    may_answer.set()
    assert [answer.error for answer in await call] == ["", ""]
    assert len(rig.specs()) == len(rig.records()) == 2


async def test_a_claim_keeps_its_gpu_through_a_reboot_that_changes_the_minors(rig):
    await rig.start(ALONE)
    claim = await rig.prepared(rig.names[0])
    stored = rig.node.path("/var/lib/gpu-node-agent/gpus.json")
    await eventually(lambda: json.loads(stored.read_text())["data"][0]["dra_minor"] is not None)
    await rig.kill()
    rig.node.swap_gpus(0, 1)
    await rig.start_again()
    _, nodes = rig.edits(await rig.prepare(claim))
    [minor] = [gpu.minor for gpu in rig.node.gpus if gpu.uuid == rig.uuids[0]]
    assert f"gpu-{minor}" != rig.names[0]
    assert f"/dev/nvidia{minor}" in nodes


async def test_names_that_were_never_published_follow_the_minors_as_nvidias_do(rig):
    await rig.start("--set=dra.enabled=false", registers=False)
    await rig.kubelet.offered(len(rig.uuids))
    await rig.agent.stop()
    rig.node.swap_gpus(0, 1)
    await rig.start(ALONE)
    assert (await rig.lists(rig.names[1]))["attributes"]["uuid"]["string"] == rig.uuids[0]


async def test_a_claim_stays_prepared_while_its_deleted_pod_still_runs(rig):
    async with runtime(rig.node.root, CONTAINERD, "containerd", "v2.0.4", sandboxes=(sandboxes := [])):
        await rig.start(ALONE)
        claim = await rig.prepared(rig.names[0], pods=["forced"])
        pod = {"name": "forced", "namespace": "default", "uid": claim.status["reservedFor"][0]["uid"]}
        sandboxes.append(cri_pb2.PodSandbox(pod=pod, state=0))
        [error] = await rig.kubelet.dra.unprepare(claim)
        assert "pod default/forced still runs" in error
        assert rig.specs()
        sandboxes[0].state = 1
        await rig.end(claim)
        assert not rig.specs()
