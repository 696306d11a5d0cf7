"""Who holds and uses each device."""

from tests.process.stand_in_runtime import containerd

MIB = 2**20
USED, IDLE, STRAYS = "DCGM_FI_DEV_FB_USED", "gpu_agent_device_idle_seconds", "gpu_agent_unallocated_processes"
MEMORY, BUSY = "gpu_agent_pod_memory_used_bytes", "gpu_agent_pod_utilization_ratio"
CONFIG = """
resources: {gpus: [{pattern: "*T4*", name: small}]}
sharing: {timeSlicing: {resources: [{name: gpu, rename: gpu.shared, replicas: 4, devices: [2]}]}}
"""


def by(label, scrape, name, **labels):
    return {series.labels.get(label): series.value for series in scrape.find(name, **labels)}


async def test_pods_are_named_on_every_kind_of_resource_and_nothing_counts_twice(make_node, serve, tmp_path):
    node = make_node(model=["a100", "t4", "a100", "a100"], links="none", mig={3: ["3g.20gb", "1g.5gb"]})
    (config := tmp_path / "config.yaml").write_text(CONFIG)
    kubelet, agent = await serve(node, f"--config-file={config}")
    for count, resource in ((1, "gpu"), (1, "small"), (4, "gpu.shared"), (1, "mig-3g.20gb")):
        await kubelet.offered(count, f"nvidia.com/{resource}")
    whole = await kubelet.admit(1, pod="whole", namespace="ml", container="train")
    await kubelet.admit(1, "nvidia.com/small", pod="renamed")
    a = await kubelet.admit(2, "nvidia.com/gpu.shared", pod="a")
    b = await kubelet.admit(1, "nvidia.com/gpu.shared", pod="b")
    part = await kubelet.admit(1, "nvidia.com/mig-3g.20gb", pod="part")
    node.add_process(0, memory_mib=100, utilisation=90, pod=whole.uid, cgroups="v1")
    node.add_process(2, memory_mib=200, utilisation=10, pod=a.uid, cgroups="cgroupfs")
    node.add_process(2, memory_mib=300, utilisation=15, pod=a.uid)
    node.add_process(2, memory_mib=700, utilisation=40, pod=b.uid)
    node.add_process(3, mig=0, memory_mib=900, pod=part.uid)
    memory = {"whole": 100 * MIB, "renamed": 0, "a": 500 * MIB, "b": 700 * MIB, "part": 900 * MIB}
    scrape = await agent.metrics(lambda s: by("pod", s, MEMORY) == memory)

    assert by("pod", scrape, USED) == {"whole": 100, "renamed": 0, "a": 1200, "part": 900, None: 0}
    assert sum(scrape.values(USED)) * MIB == sum(scrape.values(MEMORY))
    assert scrape.find(USED, gpu=0, pod="whole", namespace="ml", container="train")
    assert scrape.find(USED, pod="part", GPU_I_PROFILE="3g.20gb")
    assert by("pod", scrape, BUSY) == {"whole": 0.9, "renamed": 0, "a": 0.25, "b": 0.4}
    assert by("pod", scrape, "gpu_agent_pod_devices", resource="nvidia.com/gpu.shared") == {"a": 2, "b": 1}
    assert scrape.values("gpu_agent_devices_allocated", resource="nvidia.com/gpu.shared") == [3]
    assert not scrape.find(STRAYS)
    assert not scrape.find(IDLE, gpu=3), "an A100 cannot tell whether a MIG device's process works"

    kubelet.end(whole)
    kubelet.end(a)
    await kubelet.admit(1, "nvidia.com/gpu.shared", pod="c")
    await agent.metrics(lambda s: by("pod", s, USED, gpu=0) == {None: 100} and s.find(USED, gpu=2, pod="b"))


async def test_an_init_container_that_handed_its_gpu_on_does_not_count(make_node, serve):
    kubelet, agent = await serve(make_node(gpus=1))
    await kubelet.offered(1)
    first = await kubelet.admit(1, pod="job", container="fetch", init=True)
    await kubelet.admit(1, pod="job", container="main", ids=first.ids)
    await agent.status(lambda report: {h["container"] for h in report["holders"]} == {"fetch", "main"})
    scrape = await agent.metrics(lambda s: s.find(USED, pod="job"))
    assert scrape.values("gpu_agent_pod_devices") == [1]


async def test_strays_are_shown_but_a_process_of_unknown_origin_is_blamed_on_nobody(make_node, serve):
    node = make_node(gpus=3)
    async with containerd(node.root):
        kubelet, agent = await serve(node)
        await kubelet.offered(3)
        pod = await kubelet.admit(2, pod="job", ids=[gpu.uuid for gpu in node.gpus[:2]])
        await agent.metrics(lambda s: s.values(MEMORY) == [0, 0])
        node.add_process(0, name="on-the-host", memory_mib=10)
        node.add_process(0, name="of-another-pod", pod="0f6b1c52-7a1e-4d0c-9d55-2f1d7c3e8a90")
        node.add_process(2, name="on-a-free-gpu", pod=pod.uid)
        hidden = node.add_process(1, name="hidden", pod=pod.uid)
        node.path(f"/proc/{hidden}/cgroup").unlink()
        scrape = await agent.metrics(lambda s: by("gpu", s, MEMORY) == {"0": 0} and s.find(STRAYS, gpu=2))
    assert by("process", scrape, STRAYS) == {"on-the-host": 1, "of-another-pod": 1, "on-a-free-gpu": 1}
    assert scrape.values("gpu_agent_unallocated_memory_used_bytes", process="on-the-host") == [10 * MIB]


async def test_an_allocated_gpu_is_idle_until_it_works(make_node, serve):
    node = make_node(gpus=2)
    kubelet, agent = await serve(node)
    await kubelet.offered(2)
    pod = await kubelet.admit(1, ids=[node.gpus[0].uuid])
    node.add_process(0, pod=pod.uid)
    scrape = await agent.metrics(lambda s: sum(s.values(IDLE)) > 0.7)  # over several samples
    assert list(by("gpu", scrape, IDLE)) == ["0"]
    node.set_telemetry(0, decoder_utilisation=30)
    await agent.metrics(lambda s: s.values(IDLE) == [0])


async def test_a_pods_own_labels_are_on_its_series_and_replace_no_other(make_node, serve, api):
    def pod(admission, labels, uid=None):
        metadata = {"namespace": admission.namespace, "name": admission.pod, "uid": uid or admission.uid}
        return {"metadata": metadata | {"labels": labels}, "spec": {"nodeName": api.name}}

    api.forbidden.add(("list", "pods"))
    kubelet, agent = await serve(
        make_node(gpus=2),
        "--kubernetes-enable-pod-uid",
        **api.env,
        DCGM_EXPORTER_KUBERNETES_ENABLE_POD_LABELS="true",
        GPU_AGENT_METRICS__EXTRA_FIELDS="DCGM_EXP_XID_ERRORS_COUNT,DCGM_EXP_P2P_STATUS",
    )
    await kubelet.offered(2)
    ml, web = [await kubelet.admit(1, pod="job", namespace=namespace) for namespace in ("ml", "web")]
    plain = await agent.metrics(
        lambda s: s.find("gpu_agent_findings", code="pod-labels-unread") and s.find(MEMORY, pod_uid=ml.uid)
    )
    ours = {name for series in plain.series if "pod" in series.labels for name in series.labels}
    api.put_pod(pod(ml, {"acme.io/team": "vision"} | dict.fromkeys(ours, "forged")))
    api.put_pod(pod(web, {"acme.io/team": "shop"}))
    api.forbidden.clear()
    scrape = await agent.metrics(
        lambda s: (
            s.find(USED, acme_io_team="shop") and not s.find("gpu_agent_findings", code="pod-labels-unread")
        )
    )
    for name in (USED, MEMORY):
        teams = {series.labels["namespace"]: series.labels["acme_io_team"] for series in scrape.find(name)}
        assert teams == {"ml": "vision", "web": "shop"}
    forged = {name for series in scrape.series for name, value in series.labels.items() if value == "forged"}
    assert forged == {f"pod_label_{name}" for name in ours}
    asked = {request.query["fieldSelector"] for request in api.requests if request.resource == "pods"}
    assert asked == {f"spec.nodeName={api.name}"}

    api.put_pod(pod(ml, {"acme.io/team": "speech"}))
    api.put_pod(pod(web, {"acme.io/team": "next"}, uid="of-its-successor"))
    await agent.metrics(lambda s: by("acme_io_team", s, USED).keys() == {"speech", None})
    api.go_down()
    scrape = await agent.metrics(lambda s: s.find("gpu_agent_findings", code="pod-labels-unread"))
    assert scrape.find(USED, acme_io_team="speech")


async def test_one_gpus_reset_does_not_restart_anothers_idle_time(make_node, api, serve):
    node = make_node(gpus=2)
    kubelet, agent = await serve(node, **api.env, GPU_AGENT_VALIDATOR__CUDA="false")
    await kubelet.offered(2)
    await kubelet.admit(1, ids=[node.gpus[1].uuid])
    node.hang(0, "gpuSimResetGpu")
    [before] = (await agent.metrics(lambda seen: sum(seen.values(IDLE)) > 2)).values(IDLE)
    api.set_annotations({"gpu-node-agent/reset": "0"})
    await agent.metrics(lambda seen: not seen.find("DCGM_FI_DEV_GPU_TEMP"))
    node.clear_faults()
    scrape = await agent.metrics(lambda seen: seen.find("DCGM_FI_DEV_GPU_TEMP") and seen.values(IDLE))
    assert scrape.values(IDLE)[0] > before
