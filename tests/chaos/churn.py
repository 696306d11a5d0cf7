"""This module starts and deletes pods. There are more pods than GPUs, so one usually waits for any offer."""

from tests.chaos import scenario
from tests.chaos.clients import DOMAINS, DRA_API, NAME, PODS
from tests.chaos.intent import Tenant
from tests.e2e.harness import claims
from tests.e2e.harness.domains import API
from tests.e2e.harness.release import NAMESPACE
from tests.e2e.harness.waiting import PATIENCE
from tests.e2e.harness.workload import UNPRIVILEGED

# These are the kinds of pod, with their weights. Each is missing from one of the sources from which the agent
# learns of holders, or shows in only one.
HABITS = {
    "plain": 5,
    "init": 2,  # Only its init container asks for a device.
    "forced": 2,  # It is deleted by force, and outlives its API object.
    "busy": 2,  # NVML lists its process.
    "mps": 2,  # If it claims a whole GPU, the claim gets an MPS daemon and a CDI spec.
}
_ARRIVALS_PER_FAULT = 0.7
_LIFE_IN_FAULTS = (2, 30)


def churn(world, step, random):
    """Delete the pods that are due, and maybe add one. It does not wait, so that both race the fault."""
    intent = world.intent
    world.delete_pods(tenant.name for tenant in intent.tenants.values() if tenant.leaves_at <= step)
    if random.random() < _ARRIVALS_PER_FAULT:
        # Now and then a pod waits for a resource that a later config will bring.
        later = random.choice(list(scenario.CONFIGS)), random.choice(list(scenario.LAYOUTS))
        config, layout = later if random.random() < 0.25 else (intent.config, intent.layout)
        resource = random.choice(scenario.resources(config, layout))
        [habit] = random.choices(list(HABITS), list(HABITS.values()))
        admit(
            world,
            Tenant(
                f"{world.fleet.prefix}-{step:05}", resource, habit, step + random.randint(*_LIFE_IN_FAULTS)
            ),
        )


def create_templates(world):
    templates = {
        scenario.CLAIM: {"requests": [claims.request()]},
        scenario.PARTITION: {"requests": [claims.request(kind="mig", where="gpu.profile.startsWith('3g.')")]},
        "mps": {"requests": [claims.request()], "config": [claims.sharing("MPS")]},
    }
    for name, devices in templates.items():
        template = {"metadata": {"name": name}, "spec": {"spec": {"devices": devices}}}
        world.api.call("POST", f"{DRA_API}/namespaces/default/resourceclaimtemplates", template)
    spec = {"numNodes": 0, "channel": {"resourceClaimTemplate": {"name": scenario.CHANNEL}}}
    domain = {"apiVersion": API, "kind": "ComputeDomain", "metadata": {"name": scenario.DOMAIN}}
    world.api.call("POST", DOMAINS, domain | {"spec": spec})


def run_pod(world, resource, habit="plain", leaves_at=0):
    """Start a pod, and return its container that has the device once that runs."""
    admit(world, tenant := Tenant(world.new_name(habit), resource, habit, leaves_at))

    def holders():
        return [each for each in world.containers_of(tenant.name) if each.name != scenario.PREPARE]

    world.until(f"{tenant.name} to run", holders)
    return holders()[0]


def await_admissions(world, seconds=PATIENCE):
    """Wait until a restarted kubelet has admitted or refused all its old pods.

    It does that before it looks at a new pod, so this adds a pod that it refuses, and waits for the refusal.
    """
    path = f"/api/v1/namespaces/{NAMESPACE}/pods"
    container = {"name": "main", "image": "localhost/absent", "imagePullPolicy": "Never"}
    spec = {"containers": [container], "nodeName": NAME, "nodeSelector": {"no-such-label": "true"}}
    pod = world.api.call("POST", path, {"metadata": {"generateName": "latecomer-"}, "spec": spec})
    path += f"/{pod['metadata']['name']}"
    world.until(
        "the kubelet's answer", lambda: world.api.call("GET", path)["status"]["phase"] == "Failed", seconds
    )
    world.api.call("DELETE", path)


def admit(world, tenant):
    world.intent.tenants[tenant.name], tenant.kills_before = tenant, len(world.intent.killed)
    idle = {"name": "main", "image": "localhost/workload:lab", "securityContext": UNPRIVILEGED}
    holder = idle | {"resources": {"limits": {tenant.resource: 1}}}
    if tenant.habit == "forced":
        holder["command"] = ["sleep", "infinity"]  # As pid 1, it ignores SIGTERM.
    if tenant.resource == scenario.CHANNEL:
        holder["name"] = scenario.MEMBER
    spec = {
        "containers": [holder],
        "nodeSelector": {"kubernetes.io/hostname": NAME},
        "hostNetwork": True,  # A network namespace would double a pod's cost.
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": 2,
    }
    if tenant.has_claim:
        holder["resources"] = {"claims": [{"name": "claim"}]}
        template = "mps" if tenant.uses_mps else tenant.resource
        spec["resourceClaims"] = [{"name": "claim", "resourceClaimTemplateName": template}]
    if tenant.habit == "init":
        spec |= {"initContainers": [holder | {"name": "init"}], "containers": [idle]}
    if tenant.habit == "prepared":
        spec["initContainers"] = [holder | {"name": scenario.PREPARE, "command": ["true"]}]
    world.api.call("POST", PODS, {"metadata": {"name": tenant.name, "labels": {"node": NAME}}, "spec": spec})
