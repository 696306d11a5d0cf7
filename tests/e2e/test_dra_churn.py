"""Pods of both APIs come and go on 8 GPUs while the split between the APIs changes. FULL=1 runs 200.

The pods are the judges. Each locks a file for its GPU for as long as it runs, and writes down how that went.
"""

import os
import random
import time
from collections import defaultdict

import pytest

from tests.e2e.harness import claims
from tests.e2e.harness.claims import Claimant
from tests.e2e.harness.node import NAME
from tests.e2e.harness.waiting import PATIENCE, eventually
from tests.e2e.harness.workload import container

PODS = 200 if os.environ.get("FULL") else 20
AT_ONCE = 10
PODS_PER_SPLIT = 5
LOCKS = "/run/churn"
JUDGE = """
gpu=$(cd /dev && echo nvidia[0-9]*)
exec 9>>"/locks/$gpu"
flock -n 9 && verdict=alone || verdict=shared
echo "$HOSTNAME $0 $verdict $gpu" >>/locks/log
trap exit TERM; sleep "$1" 9>&- & wait
"""


@pytest.fixture
def verdicts(node):
    """Gives each pod's name, API, verdict and GPU."""
    node.sh(f"mkdir -m 777 {LOCKS} && install -m 666 /dev/null {LOCKS}/log")
    yield lambda: [line.split(maxsplit=3) for line in node.run("cat", f"{LOCKS}/log").splitlines()]
    node.sh(f"rm -r {LOCKS}")


def judge(node, api, seconds, *, source=None, device=None, **resources):
    """`device` is a node of the host that the pod takes behind the agent's back."""
    paths = {"locks": (LOCKS, "/locks")} | ({"device": (device, device)} if device else {})
    main = container("main", **resources) | {
        "command": ["sh", "-c", JUDGE, api, str(seconds)],
        "volumeMounts": [{"name": name, "mountPath": inside} for name, (_, inside) in paths.items()],
    }
    return Claimant.create(
        node,
        0,
        containers=[main],
        volumes=[{"name": name, "hostPath": {"path": outside}} for name, (outside, _) in paths.items()],
        resourceClaims=[{"name": "claim", **source}] if source else [],
        restartPolicy="Never",
    )


def give_dra(node, indices):
    chosen = ",".join(map(str, indices))
    node.kubectl("annotate", "node", NAME, "--overwrite", f"gpu-node-agent/dra-devices={chosen}")


def swap_sides_under_two_holders(node, gpus, asks, verdicts, split):
    """The worst case, whatever the machine's speed: more pods want each held GPU than there are free ones."""
    node.await_allocatable(8 - len(split))
    before = {claims.name_of(gpus[index]) for index in split}
    eventually("the split to settle", lambda: claims.on_offer(node), before.__eq__)

    def judged(pods):
        return {pod.name for pod in pods} & {name for name, *_ in verdicts()}

    holders = [judge(node, api, "infinity", **asks[api]) for api in asks]
    eventually("both holders", lambda: len(judged(holders)) == 2)
    give_dra(node, set(range(8)) - set(split))
    wanted = {"dra": 8 - len(split), "plugin": len(split)}

    eventually(
        "the free GPUs to change sides",
        lambda: (claims.on_offer(node), node.allocatable()),
        lambda seen: len(seen[0] - before) >= wanted["dra"] - 1 and seen[1] >= wanted["plugin"] - 1,
    )
    takers = [judge(node, api, "infinity", **asks[api]) for api in asks for _ in range(wanted[api])]

    def undecided():
        waiting = node.get("events", "--field-selector=reason=FailedScheduling")["items"]
        return {pod.name for pod in takers} - judged(takers) - {e["involvedObject"]["name"] for e in waiting}

    eventually("each pod to run or to wait", undecided, lambda names: not names)
    for holder in holders:
        holder.delete()
    eventually("all 8 GPUs to be taken", lambda: len(judged(takers)) == 8)


@pytest.mark.timeout(900 + 10 * PODS)
def test_no_gpu_is_ever_held_through_both_apis(node, sim, release, verdicts):
    sim.create()
    agent = release.install(settings={"dra": {"enabled": True, "devices": [0, 1, 2, 3]}})
    node.await_allocatable(4)
    asks = {
        "dra": {"source": claims.template(node), "claims": [{"name": "claim"}]},
        "plugin": {"limits": {"nvidia.com/gpu": 1}},
    }
    chance, in_flight, started, refused = random.Random(8), {}, 0, 0
    deadline = time.monotonic() + PATIENCE
    while started < PODS or in_flight:
        assert time.monotonic() < deadline, f"no pod has ended for {PATIENCE} s: {in_flight}"
        while started < PODS and len(in_flight) < AT_ONCE:
            api = chance.choice(list(asks))
            in_flight[judge(node, api, chance.choice([0, 1, 2, 6]), **asks[api]).name] = api
            started += 1
            if started > AT_ONCE and started % PODS_PER_SPLIT == 0:
                give_dra(node, split := chance.sample(range(8), chance.randint(3, 5)))
        for pod in node.pods():
            name, status = pod["metadata"]["name"], pod["status"]
            if name in in_flight and status["phase"] in ("Succeeded", "Failed"):
                deadline = time.monotonic() + PATIENCE
                api = in_flight.pop(name)
                node.kubectl("delete", "pod", name, "--wait=false")
                if status["phase"] == "Failed":
                    # Bound just before the Node showed a GPU as withheld. A controller would replace it.
                    assert api == "plugin", status
                    assert status["reason"] in ("UnexpectedAdmissionError", "OutOfnvidia.com/gpu"), status
                    refused += 1
                    in_flight[judge(node, api, 1, **asks[api]).name] = api
        time.sleep(0.5)

    seen, apis = verdicts(), defaultdict(set)
    assert [line for line in seen if line[2] != "alone"] == []
    assert len(seen) == PODS
    for _, api, _, gpu in seen:
        apis[gpu].add(api)
    assert apis.keys() <= {f"nvidia{minor}" for minor in range(8)}, "a pod had no GPU, or several"
    assert any(len(each) == 2 for each in apis.values()), "no GPU changed hands"
    print(f"{PODS} pods ran, {refused} were refused admission; APIs by GPU: {dict(apis)}")

    swap_sides_under_two_holders(node, sim.show()["gpus"], asks, verdicts, split)
    assert [line for line in verdicts() if line[2] != "alone"] == []
    assert agent.restarts() == 0

    # The control: the judges do notice a GPU that has two holders.
    *_, gpu = verdicts()[-1]
    thief = judge(node, "plugin", 0, device=f"/dev/{gpu}")
    eventually("the thief to be noticed", lambda: [thief.name, "plugin", "shared", gpu] in verdicts())
