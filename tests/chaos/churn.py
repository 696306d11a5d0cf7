"""Pods that come and go. There are more than GPUs, so one is usually waiting for whatever is offered."""

from tests.chaos import scenario
from tests.chaos.clients import PODS
from tests.chaos.intent import Tenant
from tests.e2e.harness.workload import UNPRIVILEGED

# Each hides from one of the sources that the agent has for holders, or is known to only one.
HABITS = {
    "plain": 5,
    "init": 2,  # it asks only in an init container
    "forced": 2,  # it is deleted by force, and outlives its API object
    "busy": 2,  # NVML lists its process
}
_ARRIVALS_PER_FAULT = 0.6
_LIFE_IN_FAULTS = (2, 30)


def churn(world, step, random):
    """Does not wait, so that admissions and exits race the fault."""
    intent = world.intent
    world.dismiss(tenant.name for tenant in intent.tenants.values() if tenant.leaves_at <= step)
    if random.random() < _ARRIVALS_PER_FAULT:
        # Now and then a pod waits for a resource that a later config will bring.
        later = random.choice(list(scenario.CONFIGS)), random.choice(list(scenario.LAYOUTS))
        config, layout = later if random.random() < 0.25 else (intent.config, intent.layout)
        resource = random.choice(scenario.resources(config, layout))
        [habit] = random.choices(list(HABITS), list(HABITS.values()))
        admit(world, Tenant(f"pod-{step:04}", resource, habit, step + random.randint(*_LIFE_IN_FAULTS)))


def admit(world, tenant):
    world.intent.tenants[tenant.name] = tenant
    idle = {"name": "main", "image": "localhost/workload:lab", "securityContext": UNPRIVILEGED}
    holder = idle | {"resources": {"limits": {tenant.resource: 1}}}
    if tenant.habit == "forced":
        holder["command"] = ["sleep", "infinity"]  # as a first process it ignores SIGTERM
    spec = {
        "containers": [holder],
        "hostNetwork": True,  # a network of its own would double what a pod costs
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": 2,
    }
    if tenant.habit == "init":
        spec |= {"initContainers": [holder | {"name": "init"}], "containers": [idle]}
    world.api.call("POST", PODS, {"metadata": {"name": tenant.name}, "spec": spec})
