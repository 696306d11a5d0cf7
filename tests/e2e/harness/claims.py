"""These helpers create claims as users write them for NVIDIA's driver, and pods that use them."""

import itertools

from tests.e2e.harness.waiting import eventually
from tests.e2e.harness.workload import Workload, container

DRIVER = "gpu.nvidia.com"
API = "resource.k8s.io/v1"
ALPHA_GATES = (
    *("DRAPartitionableDevices", "DRADeviceTaints", "DRAConsumableCapacity"),
    *("DRAExtendedResource", "ResourceHealthStatus"),
)

_serial = itertools.count(1)


def request(name="gpu", kind="gpu", *, where=None, **fields):
    """Build a device request.

    `where` is a CEL condition, in which `gpu.` stands for the driver's attributes.
    """
    if where:
        expression = f"cel.bind(gpu, device.attributes['{DRIVER}'], {where})"
        fields["selectors"] = [{"cel": {"expression": expression}}]
    return {"name": name, "exactly": {"deviceClassName": f"{kind}.nvidia.com", **fields}}


def mig(name, profile, where="true"):
    return request(name, "mig", where=f"gpu.profile == '{profile}' && {where}")


def exactly(gpu, name="gpu", **fields):
    """Build a request for one particular GPU of `sim.show()`."""
    return request(name, where=f"gpu.uuid == '{gpu['uuid']}'", **fields)


def sharing(strategy, *requests, **fields):
    parameters = {
        "apiVersion": "resource.nvidia.com/v1beta1",
        "kind": "GpuConfig",
        "sharing": {"strategy": strategy, **fields},
    }
    return {"requests": requests, "opaque": {"driver": DRIVER, "parameters": parameters}}


def claim(node, *requests, **devices):
    """Create a ResourceClaim, and return the fields by which a pod's spec refers to it."""
    return {"resourceClaimName": _create(node, "ResourceClaim", _spec(requests, devices))}


def template(node, *requests, **devices):
    spec = {"spec": _spec(requests, devices)}
    return {"resourceClaimTemplateName": _create(node, "ResourceClaimTemplate", spec)}


def _spec(requests, devices):
    return {"devices": {"requests": requests or [request()], **devices}}


def _create(node, kind, spec):
    name = f"claim-{next(_serial)}"
    node.create({"apiVersion": API, "kind": kind, "metadata": {"name": name}, "spec": spec})
    return name


class Claimant(Workload):
    """Represents a pod that uses a claim."""

    @classmethod
    def of(cls, node, source, **containers):
        """Create the pod. Each container is given the name of one request, or None for the whole claim."""
        # A kubelet of 1.34 reports a device's health only if the pod calls the claim by its own name.
        [alias] = source.values()
        specs = [
            container(name, claims=[{"name": alias, "request": request}])
            for name, request in (containers or {"main": None}).items()
        ]
        return cls.create(node, 0, containers=specs, resourceClaims=[{"name": alias, **source}])

    def await_all_running(self):
        def running(status):
            return status["phase"] == "Running" and all(each["ready"] for each in status["containerStatuses"])

        eventually(f"all of {self.name} to run", self.pod_status, running)

    def nodes(self, name=None):
        """Return the device nodes of GPUs and of MIG instances that a container has."""
        words = ("find", "/dev", "-name", "nvidia[0-9]*", "-o", "-name", "nvidia-cap[0-9]*")
        return set(self.inside(name, *words).split())

    def inside(self, name, *command, stdin=""):
        chosen = [f"--container={name}"] if name else []
        return self._kubectl("exec", "--stdin", self.name, *chosen, "--", *command, stdin=stdin)

    def await_event(self, reason, words):
        def messages():
            selector = f"fieldSelector=reason={reason},involvedObject.name={self.name}"
            events = self.node.read(f"/api/v1/namespaces/default/events?{selector}")["items"]
            return " ".join(event["message"] for event in events)

        return eventually(f"{self.name} to be told: {words}", messages, lambda seen: words in seen)

    def await_refusal(self, words):
        """Wait for an Event that says why the claim is not prepared, and check that nothing started."""
        self.await_event("FailedPrepareDynamicResources", words)
        assert "waiting" in eventually("the status, which can follow the Event", self.container)["state"]

    def nudge(self):
        """Annotate the pod, so that the kubelet retries it now and not in a minute."""
        self.node.kubectl("annotate", "pod", self.name, "--overwrite", f"nudged={next(_serial)}")

    def nudge_until(self, what, condition):
        eventually(what, lambda: condition() or self.nudge())


def slices(node):
    return [each["spec"] for each in node.slices()]


def published(node):
    """Return the published devices by name, and check that the pool is complete."""
    specs = slices(node)
    assert all(spec["pool"] == specs[0]["pool"] | {"resourceSliceCount": len(specs)} for spec in specs)
    return {device["name"]: device for spec in specs for device in spec["devices"] or ()}


def on_offer(node):
    effects = {name: {t["effect"] for t in d.get("taints", ())} for name, d in published(node).items()}
    return {name for name in effects if effects[name] <= {"None"}}


def name_of(gpu):
    return f"gpu-{gpu['minor']}"


def node_of(gpu):
    return f"/dev/nvidia{gpu['minor']}"


def end_all(node):
    # Delete pods first. In 1.34, an extended resource's claim never goes if it is deleted before its pod.
    for kinds in ("pods", "resourceclaims,resourceclaimtemplates"):
        node.kubectl("delete", kinds, "--all", "--timeout=90s")
