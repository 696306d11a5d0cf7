"""What the kubelet is told when a pod asks for GPUs."""

import json
import os
import shutil
import stat

import pytest
from grpclib.const import Status
from grpclib.exceptions import GRPCError

from agent.kubelet.wire import device_plugin_pb2 as wire
from agent.sim.demo.process import AgentProcess
from agent.sim.host.platforms import TRIPLET
from agent.sim.kubelet import StandInKubelet
from tests.process.stand_in_runtime import containerd, runtime

SPEC = "/var/run/cdi/gpu-node-agent-gpu.json"
STATE = "/var/lib/gpu-node-agent"
LIBCUDA = "/usr/lib64/libcuda.so.1"
PROFILE = "/etc/nvidia/nvidia-application-profiles-rc.d/10-gpu-node-agent.conf"
CONTROL = ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset"]


def sources(grant):
    return {mount.container_path: mount.host_path for mount in grant.mounts}


def file_name(node, host_path):
    return node.path(host_path).resolve(strict=True).name


async def test_a_pod_gets_its_own_nodes_and_the_driver_from_a_driver_container(make_node):
    node = make_node(platform="openshift", extras=["gds", "mofed", "gdrcopy", "imex"])
    async with StandInKubelet(node.root) as kubelet, AgentProcess(node.root):
        grant = await kubelet.allocate([(await kubelet.offered(4))[2]])
    assert {n.container_path: n.host_path for n in grant.nodes} == {
        **{path: f"/run/nvidia/driver{path}" for path in (*CONTROL, "/dev/nvidia3")},
        "/dev/dri/card3": "/dev/dri/card3",
        "/dev/dri/renderD130": "/dev/dri/renderD130",
        f"/dev/dri/by-path/pci-{node.gpus[2].bus_id}-card": "/dev/dri/card3",
        f"/dev/dri/by-path/pci-{node.gpus[2].bus_id}-render": "/dev/dri/renderD130",
    }
    assert dict(grant.env) == {
        "NVIDIA_VISIBLE_DEVICES": "void",
        "ALLOCATED_GPU_UUIDS": node.gpus[2].uuid,
        "GPU_INJECTED_BY": "gpu-node-agent",
        "NVIDIA_CTK_LIBCUDA_DIR": f"/usr/lib/{TRIPLET}",
        "TRITON_LIBCUDA_PATH": "/usr/local/nvidia/lib64",
    }
    assert len(sources(grant)) == len(grant.mounts)
    assert all(mount.read_only for mount in grant.mounts)
    found = {target: file_name(node, source) for target, source in sources(grant).items()}
    assert {
        f"/usr/lib/{TRIPLET}/libcuda.so.1": "libcuda.so.550.90.07",
        "/usr/lib64/libnvidia-ml.so.1": "libnvidia-ml.so.550.90.07",
        "/usr/local/nvidia/lib64/libnvcuvid.so.1": "libnvcuvid.so.550.90.07",
        "/usr/lib64/libGLX_nvidia.so.0": "libGLX_nvidia.so.550.90.07",
        "/usr/bin/nvidia-smi": "nvidia-smi",
        "/usr/share/glvnd/egl_vendor.d/10_nvidia.json": "10_nvidia.json",
    }.items() <= found.items()
    assert '"EGLVisibleDGPUDevices", 0x8]' in node.path(sources(grant)[PROFILE]).read_text()


async def test_gds_mofed_gdrcopy_and_imex_reach_the_pod_under_nvidias_names(make_node):
    node = make_node(gpus=1, extras=["gds", "mofed", "gdrcopy", "imex"])
    node.path("/etc/cufile.json").write_text("{}")
    env = {"GDS_ENABLED": "true", "MOFED_ENABLED": "1", "GDRCOPY_ENABLED": "T", "IMEX_CHANNEL_IDS": "0"}
    async with StandInKubelet(node.root) as kubelet, AgentProcess(node.root, env=env) as agent:
        grant = await kubelet.allocate(await kubelet.offered(1))
        assert (await agent.status())["findings"] == []
    assert {n.container_path for n in grant.nodes} >= {
        "/dev/nvidia-fs0",
        "/dev/nvidia-fs15",
        "/dev/infiniband/uverbs0",
        "/dev/infiniband/rdma_cm",
        "/dev/gdrdrv",
        "/dev/nvidia-caps-imex-channels/channel0",
    }
    assert file_name(node, sources(grant)["/etc/cufile.json"]) == "cufile.json"
    assert [grant.env[f"NVIDIA_{name}"] for name in ("GDS", "MOFED", "GDRCOPY")] == ["enabled"] * 3


async def test_an_unknown_device_is_refused_by_name_and_the_plugin_goes_on(node):
    async with StandInKubelet(node.root) as kubelet, AgentProcess(node.root):
        known = await kubelet.offered(4)
        for ids, reason in (([known[0], "GPU-nonesuch"], "'GPU-nonesuch'"), ([], "names no device")):
            with pytest.raises(GRPCError, match=reason) as refusal:
                await kubelet.allocate(ids)
            assert refusal.value.status is Status.INVALID_ARGUMENT
        # An error to a mere question would fail the pod.
        questions = [
            {"available": ["GPU-nonesuch", known[1]], "size": 1},
            {"available": known, "size": 9},
            {"available": known, "required": [known[3]], "size": 2},
        ]
        reply = await kubelet.stub().GetPreferredAllocation(
            wire.PreferredAllocationRequest(containers=questions)
        )
        assert [answer.ids for answer in reply.containers] == [[known[1]], [], known[2:]]
        assert (await kubelet.allocate(known[:1])).env["ALLOCATED_GPU_UUIDS"] == known[0]
        assert len(kubelet.registrations) == 1


async def test_pods_get_bridged_pairs_and_never_a_withheld_gpu(make_node):
    node = make_node(gpus=8, links="pairs")
    node.path(f"/dev/nvidia{node.gpus[0].minor}").unlink()
    ids = [gpu.uuid for gpu in node.gpus]
    async with (
        StandInKubelet(node.root) as kubelet,
        AgentProcess(node.root, "--set=driver.prepareNode=false"),
    ):
        await kubelet.offered(7)
        stale = wire.PreferredAllocationRequest(containers=[{"available": ids[:3], "size": 2}])
        assert (await kubelet.stub().GetPreferredAllocation(stale)).containers[0].ids == ids[1:3]
        assert (await kubelet.admit(1)).ids == [ids[1]]
        assert sorted([(await kubelet.admit(2)).ids for _ in range(3)]) == sorted(
            [ids[2:4], ids[4:6], ids[6:]]
        )


async def test_on_gke_the_cdi_spec_names_the_right_libcuda(make_node):
    node = make_node(platform="gke", gpus=2)
    node.install_libraries("535.183.01", "ubuntu")
    async with containerd(node.root), StandInKubelet(node.root) as kubelet, AgentProcess(node.root):
        uuid = (await kubelet.offered(2))[0]
        grant = await kubelet.allocate([uuid])
    assert [device.name for device in grant.cdi_devices] == [f"gpu-node-agent/gpu={uuid}"]
    assert list(grant.annotations.values()) == [f"gpu-node-agent/gpu={uuid}"]
    assert (list(grant.nodes), list(sources(grant))) == ([], [PROFILE])
    spec = json.loads(node.path(SPEC).read_text())
    mounts = {mount["containerPath"]: mount["hostPath"] for mount in spec["containerEdits"]["mounts"]}
    assert mounts[LIBCUDA] == "/home/kubernetes/bin/nvidia/lib64/libcuda.so.550.90.07"
    assert all(node.path(source).is_file() for source in mounts.values())
    [own] = [device["containerEdits"]["deviceNodes"] for device in spec["devices"] if device["name"] == uuid]
    assert (own[0]["path"], own[0]["hostPath"]) == ("/dev/nvidia1", "/dev/nvidia1")


async def test_a_reply_from_before_an_upgrade_leads_to_the_new_driver(node):
    async with StandInKubelet(node.root) as kubelet:
        async with AgentProcess(node.root):
            stored = sources(await kubelet.allocate(await kubelet.offered(4)))
        node.install_driver("570.86.15")
        node.path(node.library_dir / "libnvidia-fbc.so.570.86.15").unlink()
        # As a runtime does, when a container restarts and a source has been tidied away.
        for target in (LIBCUDA, PROFILE):
            stray = node.root / stored[target].lstrip("/")
            stray.unlink()
            stray.mkdir()
        # Pods from the time of plain replies still restart after a switch to CDI.
        async with containerd(node.root), AgentProcess(node.root):
            await kubelet.allocate(await kubelet.offered(4))
    directories = [target for target, source in stored.items() if not node.path(source).is_file()]
    assert directories == ["/usr/lib/gpu-node-agent"]
    assert file_name(node, stored[LIBCUDA]) == "libcuda.so.570.86.15"
    assert file_name(node, stored["/usr/lib64/libnvidia-tls.so.550.90.07"]) == "libnvidia-tls.so.570.86.15"
    assert node.path(stored["/usr/lib64/libnvidia-fbc.so.1"]).read_bytes() == b""


async def test_a_state_directory_that_cannot_be_written_withholds_only_where_it_is_needed(node):
    # A file in the way stops root too.
    node.path(STATE).mkdir()
    node.path(f"{STATE}/mounts").mkdir()
    node.path(f"{STATE}/mounts/v1").touch()
    node.path(f"{STATE}/egl").touch()
    async with StandInKubelet(node.root) as kubelet, AgentProcess(node.root) as agent:
        await kubelet.offered(0)
        report = await agent.status()
        assert report["reason"] == "injection-not-written"
        assert report["message"].startswith(f"Cannot write in {STATE}/mounts/v1: Not a directory.")
        async with containerd(node.root):
            grant = await kubelet.allocate(await kubelet.offered(4))
            assert (len(grant.cdi_devices), len(grant.mounts)) == (4, 0)
            assert [finding["severity"] for finding in (await agent.status())["findings"]] == ["warning"]
        shutil.rmtree(node.path(f"{STATE}/mounts"))
        async with containerd(node.root, enableCDI=False):
            await agent.status(lambda r: r["ready"] and r["injection"]["strategies"] == ["plain"])
            grant = (await kubelet.admit(1)).grant
            assert file_name(node, sources(grant)[LIBCUDA]) == "libcuda.so.550.90.07"


async def test_envvar_is_withheld_until_nvidias_runtime_is_the_default(node):
    env = {"DEVICE_LIST_STRATEGY": "envvar", "DEVICE_ID_STRATEGY": "index"}
    async with StandInKubelet(node.root) as kubelet, AgentProcess(node.root, env=env) as agent:
        async with containerd(node.root):
            report = await agent.status(lambda report: report["reason"] == "strategy-not-honoured")
            assert "containerd's default is runc" in report["message"]
            await kubelet.offered(0)
        async with containerd(node.root, default="gpu"):
            grant = await kubelet.allocate((await kubelet.offered(4))[1:3])
    assert grant.env["NVIDIA_VISIBLE_DEVICES"] == "1,2"
    assert not grant.mounts


async def test_k3s_without_nvidias_runtime_as_its_default_needs_no_setting(node):
    k3s = containerd(node.root, "v1.7.23-k3s2", socket="/run/k3s/containerd/containerd.sock", enableCDI=False)
    async with k3s, StandInKubelet(node.root) as kubelet, AgentProcess(node.root) as agent:
        grant = await kubelet.allocate(await kubelet.offered(4))
        assert (await agent.status())["runtime"] == {
            "name": "containerd",
            "version": "v1.7.23-k3s2",
            "cdi": False,
        }
    assert file_name(node, sources(grant)[LIBCUDA]) == "libcuda.so.550.90.07"
    assert not grant.cdi_devices
    assert not node.path(SPEC).exists()


async def test_a_second_runtime_does_not_take_the_place_of_one_that_restarts(node, kubelet):
    k3s = (node.root, "/run/k3s/containerd/containerd.sock", "containerd", "v1.7.23", {"enableCDI": False})
    async with containerd(node.root, "v2.0.4"), AgentProcess(node.root) as agent:
        async with runtime(*k3s):
            await agent.status(lambda report: report["ready"] and report["runtime"]["version"] == "v1.7.23")
        meanwhile = await agent.status(lambda report: report["runtime"]["version"] == "v2.0.4")
        async with runtime(*k3s, starting=True):
            await agent.status(lambda report: report["runtime"]["version"] == "v1.7.23")
            assert not (await kubelet.allocate(await kubelet.offered(4))).cdi_devices
    assert not meanwhile["runtime"]["cdi"]


async def test_a_socket_that_has_gone_shares_no_file_with_a_library_that_has(node):
    socket = node.path(name := "/run/nvidia-persistenced/socket")
    socket.parent.mkdir(parents=True, exist_ok=True)
    os.mknod(socket, stat.S_IFSOCK)
    async with StandInKubelet(node.root) as kubelet:
        async with AgentProcess(node.root):
            stored = sources(await kubelet.allocate(await kubelet.offered(4)))
        socket.unlink()
        node.path(node.library_dir / "libnvidia-fbc.so.550.90.07").unlink()
        async with AgentProcess(node.root):
            await kubelet.allocate(await kubelet.offered(4))
    node.path(stored[name]).write_text("from a container")
    assert node.path(stored["/usr/lib64/libnvidia-fbc.so.1"]).read_bytes() == b""
