"""KubeVirt, Kata and claims each get a GPU on VFIO in the form that they know."""

import json
from uuid import NAMESPACE_DNS, uuid5

import pytest
from grpclib import GRPCError

from agent.kubelet.sockets import serve
from tests.process.safety.test_not_knowing import dead_file_system, needs_mounts
from tests.process.sharing.support import eventually, finds, holders, messages
from tests.process.vfio.rig import H100, PGPU, RELEASE, WORKLOAD, nodes_of


async def test_kata_on_a_node_with_no_driver_and_a_new_mode_that_waits_for_its_pod(make_rig):
    rig = await make_rig("iommufd", gpus=2, installed=False)
    kubelet = rig.kubelet
    rig.api.set_labels({WORKLOAD: "vm-passthrough"})
    await rig.start("--set=vfio.mode=kata")
    assert sorted(await kubelet.offered(2, PGPU)) == ["0", "1"]
    await rig.api.reports("Serving")
    spec = json.loads(rig.node.path("/run/cdi/gpu-node-agent-vfio-pgpu.json").read_text())
    assert (spec["cdiVersion"], spec["kind"], spec["containerEdits"]) == ("0.5.0", PGPU, {})
    paths = {
        it["name"]: [node["path"] for node in it["containerEdits"]["deviceNodes"]] for it in spec["devices"]
    }
    assert paths == {"0": ["/dev/vfio/devices/vfio0"], "1": ["/dev/vfio/devices/vfio1"]}
    sandbox = await kubelet.admit(1, PGPU, ids=["1"], pod="sandbox")
    assert nodes_of(sandbox) == ["/dev/vfio/devices/vfio1"]
    free, held = sorted(rig.addresses, key=rig.node.state.cdevs.get)

    await rig.kill()
    kubelet.resources.clear()
    await rig.start()
    assert await kubelet.offered(1, H100) == [free]
    await finds(rig.agent, "vfio-changing", f"changes to {H100}", "held by pod default/sandbox")
    assert await kubelet.offered(1, PGPU) == ["1"]

    kubelet.force_delete(sandbox)
    with pytest.raises(GRPCError, match="not on offer"):
        await kubelet.allocate(["1"], PGPU)
    await kubelet.offered(0, PGPU)
    kubelet.end(sandbox)
    await kubelet.offered(2, H100)
    machine = await kubelet.admit(1, H100, ids=[held], pod="machine")
    group = rig.groups[rig.addresses.index(held)]
    assert nodes_of(machine) == [
        "/dev/iommu",
        f"/dev/vfio/{group}",
        "/dev/vfio/devices/vfio1",
        "/dev/vfio/vfio",
    ]
    assert not list(rig.node.path("/run/cdi").iterdir())

    await holders(rig.agent, "pod default/machine")
    kubelet.force_delete(machine)
    with pytest.raises(GRPCError, match="still-held"):
        await kubelet.allocate([held], H100)
    assert await kubelet.offered(1, H100) == [free]
    kubelet.end(machine)
    await kubelet.offered(2, H100)

    ours, theirs = kubelet.resources[H100], "kubevirt-GH100_H100_SXM5_80GB.sock"
    async with serve(kubelet.directory / theirs):
        await finds(rig.agent, "vfio-taken")
        await eventually(lambda: kubelet.registrations[-1].socket_name == theirs)
        assert len(ours.ids) == 2  # an empty list would have replaced the other plugin's
    await kubelet.offered(2, H100)


async def test_a_claim_gets_the_nodes_and_the_metadata_that_kubevirt_reads_also_after_a_reboot(make_rig):
    rig = await make_rig("iommufd")
    rig.api.dra.act_as(34)
    address, group = rig.addresses[1], f"/dev/vfio/{rig.groups[1]}"
    rig.choose(address)
    await rig.start("--set=dra.enabled=true", "--set=devicePlugin.enabled=false")
    await rig.offers([rig.names[0], "gpu-vfio-1", rig.names[2]])
    device = rig.api.dra.devices["gpu-vfio-1"]
    assert device["capacity"] == {"addressableMemory": {"value": "128Gi"}}
    attributes = {name: next(iter(value.values())) for name, value in device["attributes"].items()}
    assert (
        attributes.items()
        >= {
            "type": "vfio",
            "uuid": str(uuid5(NAMESPACE_DNS, address)),
            "vendorID": "0x10de",
            "deviceID": "0x2330",
            "productName": "GH100 [H100 SXM5 80GB]",
            "iommuFDEnabled": True,
            "resource.kubernetes.io/pciBusID": address,
        }.items()
    )

    def config(**iommu):
        return [{"kind": "VfioDeviceConfig", "iommu": iommu}]

    assert "takes a GpuConfig" in await rig.refused(
        rig.names[0], configs=[config()[0] | {"requests": ["gpu"]}]
    )
    for configs, nodes in (
        ([], {group}),
        (
            config(backendPolicy="PreferIommuFD", enableAPIDevice=True),
            {"/dev/iommu", "/dev/vfio/devices/vfio0"},
        ),
    ):
        claim = await rig.prepared("gpu-vfio-1", configs=configs)
        assert rig.edits(claim.answer) == ({"NVIDIA_VISIBLE_DEVICES": "void"}, nodes)
        await rig.end(claim)
    assert not list(rig.node.path("/run/gpu-node-agent/device-metadata").iterdir())

    configs = config(backendPolicy="LegacyOnly", enableAPIDevice=True)
    claim = await rig.prepared("gpu-vfio-1", name="vm", pods=["launcher"], configs=configs)
    [spec] = rig.specs().values()
    [mount] = spec["devices"][0]["containerEdits"]["mounts"]
    assert not spec["containerEdits"]
    assert mount["containerPath"] == (
        "/var/run/kubernetes.io/dra-device-attributes/resourceclaims/vm/gpu/gpu.nvidia.com-metadata.json"
    )
    [request] = json.loads(rig.node.path(mount["hostPath"]).read_text())["requests"]
    assert request["devices"][0]["attributes"]["resource.kubernetes.io/pciBusID"] == {"string": address}

    await rig.kill()
    rig.api.set_labels({RELEASE: "true"})
    await rig.start_again()
    await finds(rig.agent, "driver-released")
    await rig.offers(["gpu-vfio-1"])
    assert rig.edits(await rig.prepare(claim))[1] == {"/dev/vfio/vfio", group}
    rig.api.set_labels({RELEASE: None})
    await rig.offers([rig.names[0], "gpu-vfio-1", rig.names[2]])

    await rig.kill()
    rig.node.reboot()
    await rig.start_again()
    await rig.kubelet.dra.registered(3)
    assert rig.edits(await rig.prepare(claim))[1] == {"/dev/vfio/vfio", group}
    rig.choose(None)
    await finds(rig.agent, "vfio-changing", "held by pod default/launcher")
    await rig.offers([rig.names[0], rig.names[2]])
    await rig.end(claim)
    await rig.offers(rig.names)
    await holders(rig.agent)


async def test_no_name_stands_for_both_containers_and_virtual_machines(make_rig):
    rig, name = await make_rig(gpus=2), "nvidia.com/big"
    rules = json.dumps([{"pattern": "*H100*", "name": name}])
    await rig.start("--set=vfio.devices=1", f"--set=vfio.resource={name}", f"--set=resources.gpus={rules}")
    await finds(rig.agent, "vfio-refused", f"Containers ask for {name}")
    assert await rig.kubelet.offered(1, name) == rig.uuids[:1]


@needs_mounts
async def test_kubevirt_gets_its_gpu_while_the_cdi_directory_cannot_be_read(make_rig):
    rig = await make_rig(gpus=1, installed=False)
    (directory := rig.node.path("/run/cdi")).mkdir(parents=True, exist_ok=True)
    rig.api.set_labels({WORKLOAD: "vm-passthrough"})
    with dead_file_system(directory, hangs=False):
        await rig.start()
        assert await rig.kubelet.offered(1, H100) == rig.addresses
        assert "vfio-failed" not in str((await rig.agent.status())["findings"])


async def test_a_card_that_leaves_the_bus_renames_no_other(make_rig):
    rig = await make_rig()
    rig.choose("1,2")
    await rig.start("--set=dra.enabled=true", "--set=devicePlugin.enabled=false")
    await rig.offers([rig.names[0], "gpu-vfio-1", "gpu-vfio-2"])
    await rig.prepared("gpu-vfio-1", pods=["machine"])
    rig.node.remove_gpu(0)
    await rig.api.until(lambda: rig.names[0] not in rig.api.dra.devices)
    await rig.agent.status(lambda report: messages(report, "gpu-missing") or messages(report, "gpu-failed"))
    assert set(rig.api.dra.devices) == {"gpu-vfio-1", "gpu-vfio-2"}
    await rig.prepared("gpu-vfio-2", pods=["next"])
