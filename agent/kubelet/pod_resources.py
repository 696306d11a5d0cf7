"""The kubelet's list of its pods' devices. It leaves out init containers, and force-deleted pods."""

from collections import defaultdict
from pathlib import Path

from agent.kubelet.sockets import connect
from agent.kubelet.wire.pod_resources_grpc import PodResourcesListerStub
from agent.kubelet.wire.pod_resources_pb2 import PodQuestion
from agent.model.holders import Hold
from agent.model.node import Subject

_SECONDS = 3


async def list_holds(socket: Path) -> list[Hold]:
    """Raises CallError."""
    async with connect(socket, _SECONDS) as channel:
        listing = await PodResourcesListerStub(channel).List(PodQuestion())
    ids = defaultdict[tuple[Subject, str, str], set[str]](set)
    for pod in listing.pods:
        for container in pod.containers:
            for devices in container.devices:  # one entry for each NUMA node, or even each ID
                ids[Subject(pod.namespace, pod.name), container.name, devices.resource].update(devices.ids)
    return [Hold(resource, frozenset(held), pod, name) for (pod, name, resource), held in ids.items()]
