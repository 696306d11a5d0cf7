"""Reading the kubelet's checkpoint, and telling which of its entries still have a pod."""

import json
import os
import random
from contextlib import suppress

import pytest

from agent.gpus.holders import HolderTracker
from agent.host.tree import Host
from agent.kubelet.checkpoint import FILE_NAME, parse_checkpoint
from agent.kubelet.wire.device_plugin_pb2 import ContainerAllocateResponse
from agent.model.claims import Claim
from agent.model.node import Subject
from agent.model.runtime import Runtime
from agent.settings.core import Settings
from agent.sim.cluster.pods import Admission
from agent.sim.kubelet import StandInKubelet
from agent.state.shared import State
from tests.process.stand_in_runtime import CONTAINERD, runtime, sandbox

GPU = "nvidia.com/gpu"


def checkpoint(*uids, ids=None, reply="Cg=="):
    entry = {
        "ContainerName": "c",
        "ResourceName": GPU,
        "DeviceIDs": ids or {"-1": ["a"]},
        "AllocResp": reply,
    }
    return json.dumps({"Data": {"PodDeviceEntries": [entry | {"PodUID": uid} for uid in uids] or None}})


@pytest.mark.parametrize("ids", [{"0": ["a"], "1": ["b"]}, {"-1": ["a", "b"], "0": None}, ["a", "b"]])
def test_ids_are_read_from_every_numa_node_and_from_the_older_form(ids):
    [hold] = parse_checkpoint(checkpoint("u", ids=ids).encode())
    assert (hold.resource, hold.ids, hold.pod.uid, hold.container, hold.mps) == (
        GPU,
        {"a", "b"},
        "u",
        "c",
        False,
    )


@pytest.mark.parametrize("seed", range(5))
def test_a_damaged_checkpoint_is_read_or_refused_as_a_bad_value(seed):
    rng = random.Random(seed)

    def damaged(value):
        if rng.random() < 0.12:
            return rng.choice([None, 1, True, "é", [], {}, [[1]], {"a": 1}])
        if isinstance(value, dict):
            return {key: damaged(item) for key, item in value.items() if rng.random() > 0.03}
        return list(map(damaged, value)) if isinstance(value, list) else value

    for _ in range(300):
        with suppress(ValueError):
            parse_checkpoint(json.dumps(damaged(json.loads(checkpoint("u", "v")))).encode())


class Kubelet:
    def __init__(self, root):
        self.pods = root / "var/lib/kubelet/pods"
        self.pods.mkdir(parents=True)
        self._checkpoint = root / "var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"
        self._checkpoint.parent.mkdir()
        self.ledger = HolderTracker(State(Settings()), Host(root), None)

    async def records(self, *uids, at=None, **options):
        self._checkpoint.write_text(checkpoint(*uids, **options))
        if at:
            os.utime(self._checkpoint, ns=(at, at))
        return [str(hold) for hold in (await self.ledger.refresh()).allocations]


async def test_a_pod_that_is_force_deleted_before_it_was_seen_running_still_holds(tmp_path):
    kubelet = Kubelet(tmp_path)
    assert await kubelet.records("u") == []
    (kubelet.pods / "u").mkdir()
    assert await kubelet.records() == ["pod u"]
    (kubelet.pods / "u").rmdir()
    assert await kubelet.records() == []


async def test_the_checkpoint_of_hundreds_of_plain_replies_is_read_whole(tmp_path):
    kubelet = Kubelet(tmp_path)
    (kubelet.pods / "599").mkdir()
    assert await kubelet.records(*map(str, range(600)), reply="A" * 20_000) == ["pod 599"]


async def test_a_checkpoint_rewritten_within_one_tick_of_the_clock_is_read_again(tmp_path, monkeypatch):
    monkeypatch.setattr("time.time_ns", lambda: 10**18)
    kubelet = Kubelet(tmp_path)
    (kubelet.pods / "b").mkdir()
    assert await kubelet.records("a", at=10**18) == []
    assert await kubelet.records("b", at=10**18) == ["pod b"]


async def test_an_init_container_holds_while_its_sandbox_is_replaced(tmp_path):
    state, sandboxes = State(Settings()), [{"pod": {"uid": "u", "namespace": "ml", "name": "a"}, "state": 1}]
    state.runtime.set(Runtime(name="containerd", version="2", source=CONTAINERD))
    ledger = HolderTracker(state, Host(tmp_path), None)
    async with (
        StandInKubelet(tmp_path) as kubelet,
        runtime(tmp_path, CONTAINERD, "", "", sandboxes=sandboxes),
    ):
        kubelet.admitted.append(
            Admission(GPU, ["a"], ContainerAllocateResponse(), "a", "ml", "u", "c", init=True)
        )
        kubelet.admitted.append(
            Admission("example.com/nic", ["b"], ContainerAllocateResponse(), "a", "ml", "u", "main", False)
        )
        (kubelet.directory / FILE_NAME).write_text(checkpoint("u"))
        assert [str(hold) for hold in (await ledger.refresh()).allocations] == ["pod ml/a"]
        kubelet.admitted.clear()  # it has ended, and the checkpoint is not written for that
        assert (await ledger.refresh()).allocations == ()


async def test_an_ending_pod_does_not_account_for_its_successors_allocation(tmp_path):
    kubelet = Kubelet(tmp_path)
    (kubelet.pods / "old").mkdir()
    await kubelet.records("old")
    kubelet.ledger.note(GPU, frozenset("a"))
    assert await kubelet.records("new") == ["pod old"]
    (kubelet.pods / "old").rmdir()
    assert await kubelet.records("new") == ["a pod that is being admitted"]
    (kubelet.pods / "new").mkdir()
    assert await kubelet.records("new") == ["pod new"]


async def test_a_claims_pod_may_be_running_while_the_runtime_does_not_answer(tmp_path):
    state, claim = State(Settings()), Claim("c", "ml", "claim", (Subject("ml", "a", "u"),))
    state.runtime.set(Runtime(name="containerd", version="2", source=CONTAINERD))
    ledger = HolderTracker(state, Host(tmp_path), None)
    async with runtime(tmp_path, CONTAINERD, "", ""):
        assert not await ledger.is_running(claim)
    assert await ledger.is_running(claim)


@pytest.mark.parametrize(
    ("container", "running"),
    [(0, {"ready"}), (1, {"ready", "stopped"}), (2, {"ready"}), (3, {"ready", "stopped"}), (None, {"ready"})],
    ids=["created", "running", "exited", "unknown", "no-answer"],
)
async def test_a_drain_waits_for_a_container_that_outlives_its_sandbox(tmp_path, container, running):
    state = State(Settings())
    state.runtime.set(Runtime(name="containerd", version="2", source=CONTAINERD))
    sandboxes = [sandbox("ready"), sandbox("ready", ready=False), sandbox("stopped", ready=False)]
    labels = {"io.kubernetes.pod.uid": "stopped"}
    containers = None if container is None else [{"id": "c", "state": container, "labels": labels}]
    async with runtime(tmp_path, CONTAINERD, "", "", sandboxes=sandboxes, containers=containers):
        pods = await HolderTracker(state, Host(tmp_path), None).pods_besides([])
    assert set(pods) == {f"default/{name}" for name in running}
