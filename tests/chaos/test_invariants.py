"""These tests put each violation into a made-up healthy node. `self_check.py` does so on a real one."""

from collections import Counter
from dataclasses import replace
from itertools import islice

import pytest

from agent.sim.hardware import topology
from agent.sim.hardware.mig_layouts import laid_out
from tests.chaos import schedule
from tests.chaos.clients import NAME
from tests.chaos.intent import Bar, Intent, Repair, Tenant
from tests.chaos.invariants.agreement import agreement, holders_kept
from tests.chaos.invariants.holders import no_disturbance, one_owner, rightly_refused, without_strays
from tests.chaos.invariants.leaks import no_leak
from tests.chaos.invariants.safety import (
    files_kept,
    names_stay,
    no_guess,
    one_slot,
    one_use,
    stays_barred,
    stays_offered,
)
from tests.chaos.observer import Cluster, Container, Machine, Share, Slots, Traces
from tests.chaos.scenario import (
    CHANNEL,
    CLAIM,
    GPU,
    LAYOUT_LABEL,
    MEMBER,
    MIG,
    MODELS,
    MPS,
    REBOOTING,
    SHARED,
    SHARED_SPEC,
    VM,
    socket_of,
)
from tests.chaos.world import named

HALF = "3g.20gb"
BOUND = {"spec": {"nodeName": "node"}}


class Picture:
    """Describes a node under the first config and layout. One pod has GPU 0, and one has half of GPU 3."""

    def __init__(self):
        self.gpus = gpus = topology.assemble(MODELS, None, None)
        self.lay_out(3, HALF, HALF)
        self.machine, self.intent = Machine(gpus, "570.1", {}, [], []), Intent()
        gpus[4].power_limit_mw, self.slots = 500_000, Slots()
        offered = {
            GPU: {gpu.uuid for gpu in gpus[:5] if not gpu.mig},
            MIG + HALF: {device.uuid for device in gpus[3].mig},
        }
        labels = {
            "nvidia.com/cuda.driver-version.full": "570.1",
            "gpu-node-agent/driver": "ready",
            "gpu-node-agent/healthy": "true",
            f"{LAYOUT_LABEL}.state": "success",
        }
        notes = {"gpu-node-agent/config": "plain@1", "gpu-node-agent/mig-reason": "The GPUs have halves."}
        counts = {name: len(ids) for name, ids in offered.items()}
        self.cluster = Cluster(labels, notes, counts, offered, {"gpu-5": (CLAIM, gpus[5].uuid)}, {})
        specs = {SHARED_SPEC: [gpus[0].uuid, "0"]}
        self.fresh = Traces(set(map(socket_of, offered)), specs, [], ["pipe"] * 9, 2, [7], [7])
        self.traces = replace(self.fresh)
        self.half = Share(3, gpus[3].mig[0].uuid, gpus[3].mig[0].serial)
        self.run("whole", GPU, Share(0))
        self.run("half", MIG + HALF, self.half)
        self.cluster.allocated = {"whole": {(GPU, gpus[0].uuid)}, "half": {(MIG + HALF, self.half.mig)}}
        self.names, self.files = {"the CDI name 1": "/dev/nvidia2"}, {"health.json": b"99"}
        self.earlier_names, self.intent.newer_files = dict(self.names), dict(self.files)

    def lay_out(self, index, *profiles):
        self.gpus[index] = laid_out(self.gpus[index], profiles)

    def run(self, pod, resource, *shares):
        self.intent.tenants[pod] = Tenant(pod, resource)
        self.cluster.pods[pod] = BOUND
        self.machine.workloads.append(Container(pod, "main", 100, 1, shares))

    def offer(self, resource, *ids):
        self.cluster.kubelet[resource], self.cluster.allocatable[resource] = set(ids), len(ids)
        self.traces.sockets.add(socket_of(resource))

    def pause(self):
        """Pause the device plugin correctly, so that only the held IDs are still offered."""
        self.intent.paused = True
        self.offer(GPU, self.gpus[0].uuid)
        self.offer(MIG + HALF, self.half.mig)

    def bar(self, index, *pods):
        self.intent.excluded.add(index)
        self.intent.bars[index] = Bar(frozenset(pods))

    def cut_replicas(self, *listed):
        """Reduce GPU 1 from three replicas to two, while a pod holds the third."""
        self.intent.config, uuid = "sliced", self.gpus[1].uuid
        self.gpus[0].power_limit_mw = 500_000
        self.run("third", SHARED, Share(1))
        self.cluster.allocated["third"] = {(SHARED, f"{uuid}::2")}
        self.cluster.annotations["gpu-node-agent/config"] = "sliced@1"
        self.cluster.slices["gpu-4"] = (CLAIM, self.gpus[4].uuid)
        self.offer(GPU, self.gpus[0].uuid, self.gpus[2].uuid)
        self.offer(SHARED, *(f"{uuid}::{n}" for n in listed))

    def force_delete(self, pod):
        self.intent.tenants[pod].dismissed = self.intent.tenants[pod].forgotten = True

    def await_layout(self, reason):
        self.intent.layout = "whole"
        self.cluster.labels[f"{LAYOUT_LABEL}.state"] = "pending"
        self.cluster.annotations["gpu-node-agent/mig-reason"] = reason

    def pass_through(self):
        """Give GPU 1 to a virtual machine correctly."""
        gpu = self.gpus[1]
        self.intent.for_vms, self.machine.unbound, self.machine.on_vfio = {1}, {1}, {1}
        self.offer(GPU, *self.cluster.kubelet[GPU] - {gpu.uuid})
        self.offer(VM, gpu.bus_id)
        self.run("guest", VM, Share(1, vfio=True))

    def join_domain(self):
        """Start a member of the ComputeDomain correctly."""
        self.intent.tenants["rank"], self.cluster.pods["rank"] = Tenant("rank", CHANNEL), BOUND
        self.machine.members.append(Container("rank", MEMBER, 101, 1, imex_daemon=50))
        self.machine.has_clique, self.machine.imex_daemon = True, 50
        self.cluster.cliques = [[{"nodeName": NAME, "index": 0, "status": "Ready"}]]
        self.cluster.domain = {NAME: "Ready"}

    def repair(self, pool):
        self.intent.repair = Repair(1, pool)
        self.machine.reset, self.machine.asked_to_reboot = {1}, pool == "node"

    def violations(self):
        machine, intent = without_strays(self.machine, self.intent), self.intent
        return [
            *named(one_owner, machine, intent),
            *named(no_disturbance, machine, intent),
            *named(agreement, machine, self.cluster, intent),
            *named(holders_kept, machine, self.cluster, self.traces, intent),
            *named(stays_barred, machine, self.cluster.offered, intent),
            *named(stays_offered, self.cluster.offered, intent),
            *named(one_use, machine, machine.unbound, self.cluster.offered, intent),
            *named(one_slot, machine, self.slots, intent),
            *named(no_guess, machine, self.cluster.offered, intent),
            *named(names_stay, self.names, self.earlier_names),
            *named(files_kept, self.files, intent),
            *named(no_leak, machine, self.slots, self.traces, self.fresh, intent),
        ]


PLANTS = {
    "one_owner: GPU 0 has two owners: whole (as nvidia.com/gpu) and twin": lambda p: p.run(
        "twin", GPU, Share(0)
    ),
    "one_owner: GPU 0 has two owners": lambda p: p.run("sharer", SHARED, Share(0)),
    "and claimant (as gpu.nvidia.com)": lambda p: p.run("claimant", CLAIM, Share(0)),
    "one_owner: GPU 3 has two owners: half (as nvidia.com/mig-3g.20gb) and twin": lambda p: p.run(
        "twin", MIG + HALF, p.half
    ),
    "one_owner: GPU 3 has two owners": lambda p: p.run("over", GPU, Share(3)),
    "and successor (as nvidia.com/gpu)": lambda p: (
        p.force_delete("whole"),
        p.run("successor", GPU, Share(0)),
    ),
    "no_disturbance: container main of whole": lambda p: p.machine.ended.append(p.machine.workloads.pop(0)),
    "no_disturbance: container agent of": lambda p: p.machine.ended.append(Container("a", "agent", 5, 1)),
    "no_disturbance: bare asked for one": lambda p: p.run("bare", GPU),
    "but MIG is on": lambda p: p.lay_out(0),
    "but it was reset": lambda p: setattr(p.gpus[0], "resets", 1),
    "but it is in exclusive mode": lambda p: setattr(p.gpus[0], "compute_mode", 3),
    "but its instance is gone": lambda p: (p.lay_out(3), p.lay_out(3, HALF, HALF)),
    "but its MPS daemon is gone": lambda p: p.run("client", MPS, Share(1, mps_daemon=9)),
    "agreement: GPU 1 is not on offer": lambda p: p.cluster.kubelet[GPU].remove(p.gpus[1].uuid),
    "must not be on offer as nvidia.com/gpu": lambda p: p.intent.broken.add(1),
    "agreement: GPU 5 is not on offer as gpu.nvidia.com": lambda p: p.cluster.slices.clear(),
    "must not be on offer as gpu.nvidia.com": lambda p: p.cluster.slices.update(a=(CLAIM, p.gpus[1].uuid)),
    "agreement: the kubelet has": lambda p: p.cluster.allocatable.update({GPU: 9}),
    "agreement: the label nvidia.com/cuda": lambda p: setattr(p.machine, "driver", "580.1"),
    "agreement: the Node says that the config": lambda p: setattr(p.intent, "config", "sliced"),
    "agreement: GPUs [3] lack the layout": lambda p: setattr(p.intent, "layout", "whole"),
    "and the Node says pending": lambda p: p.await_layout("Waiting: GPU 3 is held by pod default/ghost."),
    "agreement: stuck is bound": lambda p: (p.run("stuck", GPU), p.machine.workloads.pop()),
    "agreement: whole was deleted": lambda p: p.cluster.pods.pop("whole"),
    "must not be on offer as nvidia.com/mig-3g.20gb": lambda p: p.await_layout("Held by pod default/half."),
    "::1 must not be on offer": lambda p: p.cut_replicas(0, 1, 2),
    "::2 of GPU 1, which is no longer healthy": lambda p: p.cut_replicas(0, 1),
    "of GPU 0, which is no longer healthy": lambda p: (p.pause(), p.cluster.kubelet[GPU].clear()),
    "holders_kept: nvidia.com/gpu has no socket": lambda p: (p.pause(), p.traces.sockets.clear()),
    "stays_barred: GPU 0 is barred, and whole has got it": lambda p: p.bar(0),
    "stays_barred: GPU 1 is barred, and GPU-": lambda p: p.bar(1),
    "stays_barred: GPU 3 is barred, and MIG-": lambda p: p.bar(3, "half"),
    "is on offer as gpu.nvidia.com": lambda p: p.bar(5),
    "no_guess: GPU 1 is on offer": lambda p: vars(p.intent).update(config="sliced", offered_before=set()),
    "names_stay: the CDI name 1 meant": lambda p: p.names.update({"the CDI name 1": "/dev/nvidia3"}),
    "files_kept: health.json": lambda p: p.files.update({"health.json": b"1"}),
    "no_leak: GPU 2 has the MIG devices": lambda p: p.lay_out(2, "1g.10gb"),
    "no_leak: GPU 5 has MIG on with ('1g.10gb',), for 0 claims": lambda p: p.lay_out(5, "1g.10gb"),
    "no_leak: GPU 1 has an empty MIG instance": lambda p: p.lay_out(1, "0c.1g.10gb"),
    "no_leak: GPU 1 has an MPS daemon": lambda p: p.machine.mps_daemons.update({9: p.gpus[1].uuid}),
    "no_leak: GPU 1 is left in exclusive mode": lambda p: setattr(p.gpus[1], "compute_mode", 3),
    "no_leak: a CDI spec is left over": lambda p: p.traces.specs.update({"old.json": []}),
    "no_leak: the CDI spec names MIG-old": lambda p: p.traces.specs[SHARED_SPEC].append("MIG-old"),
    "no_leak: the draft": lambda p: p.traces.drafts.append("/run/cdi/.a.tmp"),
    "no_leak: the socket": lambda p: p.traces.sockets.add(socket_of(SHARED)),
    "4 more descriptors": lambda p: setattr(p.traces, "descriptors", ["pipe"] * 13),
    "2 more threads": lambda p: setattr(p.traces, "threads", 4),
    "68 more descriptors": lambda p: (
        setattr(p.intent, "flooded", True),
        setattr(p.traces, "descriptors", ["socket"] * 77),
    ),
    "3 more threads": lambda p: (setattr(p.intent, "path_hangs", True), setattr(p.traces, "threads", 5)),
    "no_leak: the agent has the child processes": lambda p: p.traces.children.append(8),
    "no_leak: the processes [8] hold NVML": lambda p: p.traces.nvml_clients.append(8),
    "one_use: GPU 1 is for virtual machines": lambda p: p.machine.unbound.add(1),
    "one_use: GPU 5 is for virtual machines": lambda p: p.intent.passed_through.add(5),
    "one_use: GPU 1 has NVIDIA's driver": lambda p: p.offer(VM, p.gpus[1].bus_id),
    "but it has left NVIDIA's driver": lambda p: p.machine.unbound.add(0),
    "but not through VFIO": lambda p: (p.pass_through(), p.machine.on_vfio.clear()),
    "GPU 1 is not on offer as nvidia.com/vm": lambda p: (p.pass_through(), p.offer(VM)),
    "GPU 1 is free, and has not gone to VFIO": lambda p: p.intent.for_vms.add(1),
    "GPU 2 is free, and has not gone back from VFIO": lambda p: p.machine.unbound.add(2),
    "stays_offered: GPU-gone": lambda p: setattr(p.intent, "steady", frozenset({(GPU, "GPU-gone")})),
    "one_slot: the node holds a-reset-0 and": lambda p: p.slots.held.extend(["a-reset-0", "a-reset-1"]),
    "one_slot: a-node-0 has passed": lambda p: p.slots.seized.append("a-node-0"),
    "without a reset slot": lambda p: (p.repair("reset"), p.slots.freed.append("a-node-0")),
    "without a node slot": lambda p: p.repair("node"),
    "no_disturbance: the node is rebooted, with 2": lambda p: (
        p.repair("node"),
        p.slots.held.append("a-node-0"),
    ),
    "no_disturbance: the node is rebooted, with 0": lambda p: vars(p.machine).update(
        workloads=[], asked_to_reboot=True
    ),
    "no_leak: the node still holds the slot": lambda p: p.slots.held.append("a-reset-0"),
    "agreement: the Node has the taint": lambda p: p.cluster.taints.append(REBOOTING),
    "not the IMEX daemon that it began with": lambda p: (
        p.join_domain(),
        setattr(p.machine, "imex_daemon", 51),
    ),
    "no_leak: an IMEX daemon runs": lambda p: setattr(p.machine, "imex_daemon", 50),
    "is in the cliques as []": lambda p: (p.join_domain(), p.cluster.cliques.clear()),
    "0 members, and the ComputeDomain lists": lambda p: p.cluster.domain.update({NAME: "Ready"}),
    "two nodes have one index": lambda p: (
        p.join_domain(),
        p.cluster.cliques[0].append({"nodeName": "peer", "index": 0, "status": "Ready"}),
    ),
    "IMEX channel is not on offer": lambda p: setattr(p.cluster, "offers_channel", False),
    "GPU 4 lacks its power limit": lambda p: p.gpus[4].lose_tuning(),
    "GPU 1 still has its power limit": lambda p: setattr(p.gpus[1], "power_limit_mw", 500_000),
    "as nvidia.com/gpu, and has GPU 0": lambda p: p.cluster.allocated.update(whole={(GPU, p.gpus[1].uuid)}),
}


@pytest.mark.parametrize("verdict", PLANTS)
def test_a_planted_violation_is_found(verdict):
    picture = Picture()
    assert picture.violations() == []
    PLANTS[verdict](picture)
    assert any(verdict in sentence for sentence in picture.violations()), picture.violations()


def test_a_virtual_machine_a_member_and_a_reset_with_its_slot_are_no_violations():
    picture = Picture()
    picture.pass_through()
    picture.join_domain()
    picture.repair("reset")
    picture.slots.freed.append("a-reset-0")
    assert picture.violations() == []


def test_a_pod_may_be_refused_only_for_a_device_or_an_agent_that_has_gone():
    def is_accepted(message, *killed):
        return not named(rightly_refused, {"message": message}, Tenant("pod", GPU), Intent(killed={*killed}))

    assert is_accepted("Allocate failed due to no healthy devices present")
    assert is_accepted("rpc error: code = Unavailable", 7)
    assert not is_accepted("rpc error: code = Unavailable")
    closing = "rpc error: code = Canceled desc = grpc: the client connection is closing"
    assert (is_accepted(closing, 7), is_accepted(closing)) == (True, False)
    assert not is_accepted("rpc error: code = Internal desc = gpu-node-agent failed", 7)


def test_a_layout_may_have_failed_only_while_the_cause_that_it_names_lasts():
    picture = Picture()
    picture.await_layout("mig.json cannot be written.")
    picture.cluster.labels[f"{LAYOUT_LABEL}.state"] = "failed"
    assert any("the Node says failed" in sentence for sentence in picture.violations())
    picture.intent.unwritable = True
    assert picture.violations() == []


def test_a_layout_may_wait_for_a_pod_that_is_really_there():
    picture = Picture()
    picture.await_layout("Waiting: GPU 3 is held by pod default/half.")
    picture.offer(MIG + HALF, picture.half.mig)
    assert picture.violations() == []


def test_a_pause_leaves_the_held_ids_and_no_free_one():
    picture = Picture()
    picture.pause()
    assert picture.violations() == []
    picture.offer(GPU, picture.gpus[0].uuid, free := picture.gpus[1].uuid)
    assert picture.violations() == [f"agreement: {free} must not be on offer as {GPU}"]


@pytest.mark.parametrize(("is_mended", "runs"), [(True, True), (True, False), (False, True)])
def test_a_barred_id_comes_back_only_for_a_pod_that_has_outlasted_the_fault(is_mended, runs):
    picture = Picture()
    picture.bar(0, "whole")
    picture.intent.broken = set() if is_mended else {0}
    picture.machine.workloads = picture.machine.workloads if runs else []
    picture.intent.give_back_held_ids(picture.machine, picture.cluster.allocated)
    assert any("stays_barred" in each for each in picture.violations()) != (is_mended and runs)


def test_a_held_replica_beyond_a_cut_takes_a_free_ones_place():
    picture = Picture()
    picture.cut_replicas(0, 2)
    assert picture.violations() == []


def test_a_deleted_pod_may_start_without_a_device_only_if_it_had_no_grace_period():
    picture = Picture()
    picture.run("late", GPU)
    del picture.cluster.pods["late"]
    picture.intent.tenants["late"].dismissed = True
    assert "no_disturbance: late asked for one nvidia.com/gpu, and has 0 devices" in picture.violations()
    picture.intent.tenants["late"].forgotten = True
    assert picture.violations() == []


def test_a_seed_gives_the_same_faults_and_2200_have_each_a_dozen_times():
    order = list(islice(schedule.fault_order(7), 2200))
    assert (
        list(islice(schedule.fault_order(7), 100))
        == order[:100]
        != list(islice(schedule.fault_order(8), 100))
    )
    assert min(Counter(order)[fault] for fault in schedule.BY_NAME.values()) >= 12


def test_three_nodes_differ_in_their_faults_but_have_those_of_the_fleet_together():
    orders = [tuple(islice(schedule.fault_order(7, node=node), 500)) for node in (1, 2, 3)]
    of_fleet = {tuple(hasattr(fault, "is_of_fleet") and fault for fault in order) for order in orders}
    assert (len(set(orders)), len(of_fleet)) == (3, 1)
