"""A GPU goes to VFIO and back, and the others keep serving."""

import json
import os
import shutil

from agent.host import pci, vfio
from agent.host.tree import Host
from agent.sim.demo.fleet import summed_up
from tests.process.sharing.support import eventually, ever_healthy, finds, holders, messages
from tests.process.vfio.rig import H100, WORKLOAD, nodes_of

GPU = "nvidia.com/gpu"
MIG_CONFIG = "nvidia.com/mig.config"
# It kills the agent before or after the write that the file `countdown` names.
FATAL_TEE = """#!/bin/sh
left=$(cat {countdown}); echo $((left - 1)) > {countdown}
if [ "$left" = 1 ] && [ -e {countdown}.before ]; then kill -9 $PPID; exit 1; fi
{tee} "$@"
if [ "$left" = 1 ]; then kill -9 $PPID; fi
"""


async def test_a_gpu_is_never_unbound_under_a_holder_and_comes_back_as_it_was(make_rig, gpu_agent):
    rig = await make_rig("audio", "persistenced")
    node, kubelet, uuids, address = rig.node, rig.kubelet, rig.uuids, rig.addresses[1]
    await rig.start('--set=tuning.rules=[{"coreClock": 1200}]')
    await kubelet.offered(3)
    await eventually(lambda: node.gpus[1].core_lock)
    await kubelet.admit(1, ids=[uuids[0]], pod="bystander")
    tenant = await kubelet.admit(1, ids=[uuids[1]], pod="tenant")
    monitor = node.add_daemon("nv-hostengine", holds=[f"/dev/nvidia{node.gpus[1].minor}"])

    rig.choose("1")
    await finds(rig.agent, "vfio-changing", "held by pod default/tenant")
    kubelet.end(tenant)
    await finds(rig.agent, "vfio-changing", f"held by process {monitor} (nv-hostengine)")
    assert rig.drivers() == ["nvidia"] * 3
    node.fail("nvmlDeviceGetPersistenceMode", "UNKNOWN", 1)  # the daemon's socket then tells
    rig.end_process(monitor)
    assert await kubelet.offered(1, H100) == [address]
    node.clear_faults()
    assert node.state.bindings == {address: "vfio-pci", f"{address[:-1]}1": "vfio-pci"}
    report = await rig.settled()
    assert [gpu["index"] for gpu in report["gpus"]] == [0, 2]
    assert await kubelet.offered(2) == [uuids[0], uuids[2]]
    doctor = json.loads(gpu_agent("doctor", "--json", "--set=vfio.enabled=true", root=node.root).stdout)
    assert not [finding for finding in doctor["findings"] if address in json.dumps(finding)]

    requests = {"gpu-node-agent/reset": "1", "gpu-node-agent/check": uuids[1]}
    rig.api.set_annotations(requests)
    await rig.api.until(lambda: requests.keys().isdisjoint(rig.api.annotations), "the requests to be over")
    outcomes = {("reset", uuids[1], "not-possible"), ("check", uuids[1], "skipped")}
    await summed_up(
        rig.api, lambda seen: {(it.request, it.uuid, it.outcome) for it in seen.answers} == outcomes
    )

    rig.api.set_annotations({"gpu-node-agent/out-of-service": "1"})
    await kubelet.offered(0, H100)
    rig.api.set_annotations({"gpu-node-agent/out-of-service": None})
    await kubelet.offered(1, H100)

    machine = await kubelet.admit(1, H100, pod="machine")
    assert nodes_of(machine) == [f"/dev/vfio/{rig.groups[1]}", "/dev/vfio/vfio"]
    assert dict(machine.grant.env) == {
        "PCI_RESOURCE_NVIDIA_COM_GH100_H100_SXM5_80GB": address,
        "NVIDIA_VISIBLE_DEVICES": "void",
    }
    assert not machine.grant.mounts
    qemu = node.add_daemon("qemu-kvm", holds=[f"/dev/vfio/{rig.groups[1]}"])
    rig.choose(None)
    await finds(rig.agent, "vfio-changing", "back to containers", "held by pod default/machine")
    assert kubelet.healthy(H100) == [address]  # or a restart of the kubelet would fail the pod
    kubelet.end(machine)
    await finds(rig.agent, "vfio-changing", f"held by process {qemu} (qemu-kvm)")
    rig.end_process(qemu)
    await kubelet.offered(3)
    await rig.settled()
    await holders(rig.agent, "pod default/bystander")
    await eventually(lambda: node.gpus[1].core_lock)
    assert (node.state.bindings, node.state.unbinds_in_use, node.gpus[1].persistence) == ({}, 0, True)
    lists = kubelet.resources[GPU].lists
    assert all(uuids[0] in [it.id for it in each.devices if it.health == "Healthy"] for each in lists)
    warnings = [event for event in rig.api.events if event["type"] == "Warning"]
    texts = [each["message"] for each in warnings if each["reason"] != "OutOfService"]
    caused_here = ("is not reset", "The persistence mode of GPU 1")
    assert [each for each in texts if not any(words in each for words in caused_here)] == []


async def test_a_kill_at_each_write_ends_in_the_state_that_is_asked_for(make_rig, tmp_path):
    rig = await make_rig("persistenced", gpus=2)
    node, kubelet, countdown = rig.node, rig.kubelet, tmp_path / "countdown"
    (tee := tmp_path / "bin" / "tee").parent.mkdir()
    tee.write_text(FATAL_TEE.format(countdown=countdown, tee=shutil.which("tee")))
    tee.chmod(0o755)
    rig.env["PATH"] = f"{tee.parent}:{os.environ['PATH']}"
    await rig.start()
    await kubelet.offered(2)
    await kubelet.admit(1, ids=[rig.uuids[0]], pod="bystander")

    async def killed_at(write, choice, *, then):
        countdown.write_text(str(write or 1))
        before = countdown.with_suffix(".before")
        before.touch() if write == 0 else before.unlink(missing_ok=True)
        rig.choose(choice)
        await rig.agent.exited()
        await eventually(lambda: not node.clients() and not kubelet.healthy())
        kubelet.resources.clear()
        rig.choose(then)
        await rig.start_again()
        await kubelet.offered(1, H100) if then else await kubelet.offered(2)
        await rig.settled()
        assert rig.drivers() == ["nvidia", "vfio-pci" if then else "nvidia"]
        assert then or node.gpus[1].persistence
        assert not then or rig.uuids[1] not in ever_healthy(kubelet, GPU)

    for write in range(4):  # before the first, and after the override, the unbind and the bind
        await killed_at(write, "1", then="1")
        await killed_at(write, None, then=None)
    await killed_at(2, "1", then=None)  # the choice changes while the GPU has no driver
    await holders(rig.agent, "pod default/bystander")
    assert node.state.unbinds_in_use == 0
    assert not [event for event in rig.api.events if event["reason"] in ("GpuMissing", "GpuFailed")]


async def test_an_unbind_that_hangs_takes_down_only_its_gpu(make_rig):
    rig = await make_rig()
    rig.node.hang_unbind(2)
    await rig.start("--set=vfio.devices=2", "--set=driver.timeout=1")
    report = await finds(rig.agent, "vfio-failed", "GPU 2 cannot go to VFIO")
    assert not messages(report, "gpu-missing") + messages(report, "gpu-failed")
    assert await rig.kubelet.offered(2) == rig.uuids[:2]
    await rig.kubelet.admit(1)
    rig.node.hang_unbind(2, hangs=False)
    await rig.kubelet.offered(1, H100)
    await rig.settled()


async def test_it_refuses_what_the_iommu_cannot_keep_apart_and_says_why(make_rig, gpu_agent):
    rig = await make_rig("drm")
    rig.node.share_iommu_group(0)
    await rig.start("--set=vfio.devices=0,1")
    await finds(
        rig.agent, "vfio-refused", "also has the device 0000:0c:00.0 (mlx5_core)", "nvidia_drm has it"
    )
    assert await rig.kubelet.offered(1) == rig.uuids[2:]
    assert rig.drivers() == ["nvidia"] * 3

    without = await make_rig(iommu=False)
    flags = ("--set=vfio.enabled=true", "--set=vfio.devices=all")
    doctor = gpu_agent("doctor", *flags, root=without.node.root)
    assert (doctor.returncode, "it is in no IOMMU group" in doctor.stdout) == (1, True)

    # In its unsafe mode, VFIO makes up a group for a device that has no IOMMU.
    host, address = Host(rig.node.root), rig.node.gpus[2].bus_id
    assert vfio.group_obstacle(host, address) is None
    rig.node.write({f"{pci.DEVICES}/{address}/iommu_group/name": "vfio-noiommu\n"})
    assert vfio.group_obstacle(host, address) == "it is in no IOMMU group"


async def test_what_changes_during_the_wait_or_on_vfio_is_refused_too(make_rig):
    rig = await make_rig()
    node, kubelet = rig.node, rig.kubelet
    await rig.start()
    await kubelet.offered(3)
    tenant = await kubelet.admit(1, ids=[rig.uuids[0]], pod="tenant")
    rig.choose("0,1")
    await finds(rig.agent, "vfio-changing", "held by pod default/tenant")
    await kubelet.offered(1, H100)
    node.set_mig(0, [])
    await finds(rig.agent, "vfio-refused", "it has MIG on")
    kubelet.end(tenant)
    assert rig.drivers() == ["nvidia", "vfio-pci", "nvidia"]

    # The config that turns MIG off frees GPU 0. One that turns it on spares the chosen GPUs, in any boot.
    rig.api.set_labels({MIG_CONFIG: "all-disabled"})
    await kubelet.offered(2, H100)
    await rig.kill()
    kubelet.resources.clear()
    rig.api.set_labels({MIG_CONFIG: "all-1g.10gb"})
    node.reboot()
    await rig.start_again()
    await eventually(lambda: node.gpus[2].mig)
    await kubelet.offered(2, H100)
    assert [bool(gpu.mig) for gpu in node.gpus] == [False, False, True]

    machine = await kubelet.admit(1, H100, ids=rig.addresses[:1])
    await rig.kill()
    kubelet.resources.clear()
    node.share_iommu_group(0)
    await rig.start_again()
    await finds(rig.agent, "vfio-refused", "GPU 0", "also has the device")
    await kubelet.offered(2, H100)  # or a restart of the kubelet would fail the pod
    kubelet.end(machine)
    assert await kubelet.offered(1, H100) == rig.addresses[1:2]


async def test_the_operators_label_takes_the_whole_node_across_a_reboot_and_gives_it_back(make_rig):
    rig = await make_rig(gpus=2, model="gb200")
    kubelet, grace = rig.kubelet, "nvgrace_gpu_vfio_pci"
    await rig.start("--set=vfio.resource=nvidia.com/vm", "--set=vfio.mode=kata")
    await kubelet.offered(2)
    rig.api.set_labels({WORKLOAD: "vm-passthrough"})
    await kubelet.offered(2, "nvidia.com/vm")
    await rig.api.labelled({"gpu-node-agent/driver": "not-needed", "nvidia.com/gpu.count": None})
    report = await rig.agent.status(lambda seen: seen["reason"] == "serving" and len(seen["findings"]) == 1)
    assert (report["findings"][0]["code"], rig.drivers()) == ("all-for-vms", [grace] * 2)
    assert not rig.agent.events(code="vfio-failed")  # one's move closes NVML under the other
    await rig.api.until(lambda: "GPUHealthy" not in json.dumps(rig.api.node["status"]), "no word on health")

    await rig.kill()
    kubelet.resources.clear()
    rig.node.reboot()
    rig.api.go_down()
    await rig.start_again()
    await kubelet.offered(2, "nvidia.com/vm")
    assert not ever_healthy(kubelet, GPU)

    await rig.kill()
    rig.api.come_back()
    katas_spec = rig.node.path("/run/cdi/gpu-node-agent-vfio-vm.json")
    assert katas_spec.exists()
    await rig.start("--set=vfio.enabled=false")
    assert await kubelet.offered(2) == rig.uuids
    await eventually(lambda: not katas_spec.exists())
    await rig.settled()


async def test_on_a_vgpu_host_it_stands_aside(make_rig, gpu_agent):
    rig = await make_rig("persistenced")
    await rig.start("--set=vfio.devices=1")
    await rig.kubelet.offered(1, H100)
    rig.api.set_labels({WORKLOAD: "vm-vgpu"})
    await rig.bound(*["nvidia"] * 3)
    report = await rig.agent.status(lambda seen: seen["reason"] == "vgpu-host" and len(seen["findings"]) == 1)
    await rig.kubelet.offered(0)
    assert not rig.kubelet.healthy(H100)
    assert (report["ready"], report["driver_state"], rig.node.clients()) == (True, "not-needed", [])

    rig.api.set_labels({WORKLOAD: "container"})
    await rig.kubelet.offered(3)
    await rig.kill()
    assert gpu_agent("sim", "break", str(rig.node.root), "vgpu-host").returncode == 0
    rig.api.set_labels({WORKLOAD: None})
    rig.api.set_taints([{"key": "starting", "effect": "NoSchedule"}])
    await rig.start("--set=vfio.devices=all", "--set=readiness.startupTaint=starting")
    report = await rig.agent.status(lambda seen: seen["reason"] == "vgpu-host")
    await rig.api.until(lambda: not rig.api.node["spec"].get("taints"), "the taint to go")
    assert [finding["code"] for finding in report["findings"]] == ["vgpu-host"]
    doctor = json.loads(gpu_agent("doctor", "--json", root=rig.node.root).stdout)
    assert (doctor["ok"], [finding["code"] for finding in doctor["findings"]]) == (True, ["vgpu-host"])


async def test_a_node_with_no_driver_keeps_its_last_good_config_and_can_be_left(make_rig, tmp_path):
    rig = await make_rig(gpus=2, installed=False)
    (config := tmp_path / "config.yaml").write_text("version: v1\nagent: {vfio: {devices: all}}\n")
    await rig.start(f"--config-file={config}")
    await rig.kubelet.offered(2, H100)
    await eventually(rig.node.path("/var/lib/gpu-node-agent/config.json").exists)
    await rig.kill()
    rig.kubelet.resources.clear()
    config.write_text("version: [")
    await rig.start_again()
    await rig.kubelet.offered(2, H100)

    rig.choose(rig.addresses[1])
    await rig.bound(None, "vfio-pci")
    rig.api.set_labels({"gpu-node-agent/uninstall": "true"})
    await finds(rig.agent, "uninstalled")
    assert rig.drivers() == [None, None]


async def test_a_repaired_gpu_is_checked_before_it_goes_to_virtual_machines(make_rig):
    rig = await make_rig(gpus=2)
    rig.api.add_slots(reset=1)
    quick = "--set=health.hold=0", "--set=health.interval=0.2"
    await rig.start("--set=validator.cuda=true", "--set=repair.enabled=true", *quick)
    await rig.kubelet.offered(2)
    pod = await rig.kubelet.admit(1, ids=rig.uuids[:1], pod="tenant")
    rig.node.xid(0, 119)
    await finds(rig.agent, "repair-waits", "tenant")
    rig.choose("0")
    await finds(rig.agent, "vfio-refused")
    rig.kubelet.end(pod)
    assert await rig.kubelet.offered(1, H100) == rig.addresses[:1]
    [event] = await rig.api.until(lambda: [it for it in rig.api.events if it["reason"] == "GPURepaired"])
    assert "passed its checks" in event["message"]


async def test_a_fault_ends_with_a_reboot_after_which_no_driver_takes_the_gpu(make_rig):
    rig = await make_rig(gpus=1)
    await rig.start()
    await rig.kubelet.offered(1)
    rig.node.xid(0, 79, via="log")
    await finds(rig.agent, "xid-79")
    rig.api.set_labels({WORKLOAD: "vm-passthrough"})
    await finds(rig.agent, "vfio-refused")
    await rig.kill()
    rig.node.reboot()
    rig.node.remove_driver()
    await rig.start_again()
    await rig.kubelet.offered(1, H100)


async def test_a_warning_ends_when_its_gpu_goes_to_virtual_machines(make_rig):
    rig = await make_rig(gpus=2)
    rig.node.set_health(0, throttle="hw_thermal")
    await rig.start()
    await finds(rig.agent, "throttled")
    rig.choose("0")
    await rig.kubelet.offered(1, H100)
    await rig.settled()
