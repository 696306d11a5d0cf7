"""The four invariants, as pure functions that yield a sentence for each violation.

The first two must hold at every look. The others must come to hold after each fault.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import combinations, product

from agent.sim.state import ComputeMode
from tests.chaos.scenario import (
    CLAIM,
    CONFIGS,
    DRA,
    LAYOUT_LABEL,
    LAYOUTS,
    MIG,
    MPS,
    PARTITION,
    REPLICAS,
    SHARED,
    resource_of,
)

# What an agent may have beyond those of the campaign's first one, before any fault.
SPARE_DESCRIPTORS, SPARE_THREADS = 3, 1
SHARED_SPEC = "gpu-node-agent-gpu.json"


def without_strays(machine, intent):
    """The kubelet may still start the container of a pod that it has forgotten, and gives it no device."""
    kept = [each for each in machine.workloads if each.shares or not intent.tenants[each.pod].forgotten]
    return replace(machine, workloads=kept)


def one_owner(machine, intent):
    for first, second in combinations(machine.workloads, 2):
        tenants = intent.tenants[first.pod], intent.tenants[second.pod]
        if first.pod != second.pod and not _may_share(*tenants):
            for mine, theirs in product(first.shares, second.shares):
                if mine.gpu == theirs.gpu and (mine.mig == theirs.mig or None in (mine.mig, theirs.mig)):
                    owners = " and ".join(f"{each.name} (as {each.resource})" for each in tenants)
                    yield f"GPU {mine.gpu} has two owners: {owners}"


def _may_share(first, second):
    # The kubelet itself hands a force-deleted pod's ID on at once. No device plugin can prevent that.
    forced = first.forgotten or second.forgotten
    return (
        first.resource == second.resource
        and (first.resource in (SHARED, MPS) or forced)
        and not first.has_claim
    )


def no_disturbance(machine, intent):
    for container in machine.ended:
        tenant = intent.tenants.get(container.pod)
        if container.pid not in intent.killed and not (tenant and tenant.dismissed):
            yield f"container {container.name} of {container.pod} has ended unasked"
    for container in machine.workloads:
        tenant = intent.tenants[container.pod]
        resource = tenant.resource
        if len(container.shares) != 1:
            yield f"{container.pod} asked for one {resource}, and has {len(container.shares)} devices"
        for share in container.shares:
            if harm := _harm(machine, share, tenant):
                yield f"{container.pod} has GPU {share.gpu} as {resource}, but {harm}"


def _harm(machine, share, tenant):
    gpu, resource = machine.gpus[share.gpu], tenant.resource
    if gpu.resets != share.resets:
        return "it was reset"
    if resource.startswith((MIG, PARTITION)):
        device = next((each for each in gpu.mig or () if each.serial == share.serial), None)
        if device is None:
            return "its instance is gone"
        return resource not in (MIG + device.profile, PARTITION) and f"its instance is a {device.profile}"
    if gpu.mig is not None:
        return "MIG is on"
    if tenant.uses_mps:
        return share.mps_daemon not in machine.mps_daemons and "its MPS daemon is gone"
    return gpu.compute_mode != ComputeMode.DEFAULT and "it is in exclusive mode"


def agreement(machine, cluster, intent):
    """Between what was asked for, the hardware, the kubelet and the Node."""
    yield from _pods_agree(machine, cluster, intent)
    yield from _layout_agrees(machine, cluster, intent)

    must, may = _offers(machine, cluster, intent)
    offered = {(resource, id_) for resource, ids in cluster.kubelet.items() for id_ in ids}
    offered |= set(cluster.slices.values())
    for (resource, id_), gpu in sorted(must.items()):
        if (resource, id_) not in offered:
            yield f"GPU {gpu} is not on offer as {resource}: {id_}"
    for resource, id_ in sorted(offered - must.keys() - may):
        yield f"{id_} must not be on offer as {resource}"
    if (counts := {resource: len(ids) for resource, ids in cluster.kubelet.items()}) != cluster.allocatable:
        yield f"the kubelet has {counts}, and the Node {cluster.allocatable}"

    expected = {
        "nvidia.com/cuda.driver-version.full": machine.driver,
        "gpu-node-agent/driver": "ready",
        "gpu-node-agent/healthy": "false" if intent.broken else "true",
    }
    for key, value in expected.items():
        if cluster.labels.get(key) != value:
            yield f"the label {key} is {cluster.labels.get(key)}, not {value}"
    if (config := cluster.annotations.get("gpu-node-agent/config", "")).partition("@")[0] != intent.config:
        yield f"the Node says that the config is {config}, not {intent.config}"


def _pods_agree(machine, cluster, intent):
    running = {container.pod for container in machine.workloads}
    for name in sorted(running | cluster.pods.keys()):
        pod = cluster.pods.get(name)
        if pod is None or intent.tenants[name].dismissed:
            yield f"{name} was deleted, and is still there"
        elif pod["spec"].get("nodeName") and name not in running:
            yield f"{name} is bound to the node, and does not run"


def layout_of(gpu):
    return None if gpu.mig is None else tuple(sorted(device.profile for device in gpu.mig))


def _is_in_between(gpu):
    # A reset or a new driver leaves no instances, and then the layout may have to wait.
    layouts = {layout[gpu.index] for layout in LAYOUTS.values() if gpu.index in layout}
    return bool(layouts) and layout_of(gpu) not in {None, (), *layouts}


def _has_empty_instance(gpu):
    return any(not gpu.devices_in(instance) for instance in gpu.instances)


def is_half_made(gpu):
    return _is_in_between(gpu) or _has_empty_instance(gpu)


def to_change(machine, layout):
    return {index for index, wanted in LAYOUTS[layout].items() if layout_of(machine.gpus[index]) != wanted}


def in_the_way(machine, layout):
    """The pods that hold a device which this layout has no place for."""
    pods = set()
    for index in to_change(machine, layout):
        gpu, room = machine.gpus[index], Counter(LAYOUTS[layout][index])
        profiles = {device.uuid: device.profile for device in gpu.mig or ()}
        holders = defaultdict(list)
        for container in machine.holders(index):
            holders[profiles.get(container.shares[0].mig)].append(container.pod)
        pods |= {pod for profile, names in holders.items() if len(names) > room[profile] for pod in names}
    return pods


def _layout_state(cluster):
    return cluster.labels.get(f"{LAYOUT_LABEL}.state"), cluster.annotations.get("gpu-node-agent/mig-reason")


def _layout_agrees(machine, cluster, intent):
    state, reason = _layout_state(cluster)
    changing = to_change(machine, intent.layout)
    if intent.half_made or (state == "failed" and intent.layout_may_fail):
        return
    if state == "pending" and changing:
        # An instance that could stay may still have to move, so any holder on that GPU will do.
        with_mps = {gpu.index for gpu in machine.gpus if gpu.uuid in machine.mps_daemons.values()}
        named = [each for index in changing for each in machine.holders(index) if each.pod in reason]
        if named or (changing & with_mps and "MPS" in reason):
            return
    if (
        changing - intent.unreadable
        or state != "success"
        or not reason.startswith(f"The GPUs have {intent.layout}.")
    ):
        yield f"GPUs {sorted(changing)} lack the layout {intent.layout}, and the Node says {state}: {reason}"


def _offers(machine, cluster, intent):
    """What must be on offer, with its GPU, and what may be."""
    must, may = {}, set()
    waiting = to_change(machine, intent.layout) if _layout_state(cluster)[0] == "pending" else set()
    for gpu in machine.gpus:
        holders, for_claims = machine.holders(gpu.index), resource_of(intent.config, gpu.index) == CLAIM
        if gpu.index in intent.broken | intent.excluded or (intent.paused and not for_claims):
            continue
        if any(intent.tenants[each.pod].has_claim != for_claims for each in holders):
            continue
        if for_claims and gpu.index not in LAYOUTS[intent.layout]:
            # The scheduler keeps claims on one GPU apart, by its counters.
            may |= {(kind, each.uuid) for kind in DRA for each in (gpu, *(gpu.mig or ()))}
            must |= {} if holders else {(CLAIM, gpu.uuid): gpu.index}
            continue
        for uuid, profile in (
            [(gpu.uuid, None)] if gpu.mig is None else [(d.uuid, d.profile) for d in gpu.mig]
        ):
            resource = resource_of(intent.config, gpu.index, profile)
            held_as = {
                intent.tenants[each.pod].resource for each in holders if each.shares[0].mig in (None, uuid)
            }
            if held_as - {resource} or (
                _is_in_between(gpu) and uuid not in intent.half_made.get(gpu.index, ())
            ):
                continue
            ids = [f"{uuid}::{n}" for n in range(REPLICAS)] if resource in (SHARED, MPS) else [uuid]
            in_doubt = resource in (MPS, *DRA) and any(each.pod in intent.unrecorded for each in holders)
            if in_doubt or gpu.index in waiting | intent.half_made.keys():
                may |= {(resource, id_) for id_ in ids}
            else:
                must |= {(resource, id_): gpu.index for id_ in ids}
    return must, may


def no_leak(machine, traces, fresh, intent):
    """`fresh` are the traces of the agent before any fault."""
    yield from _hardware_is_clean(machine, intent)

    devices = {device.uuid for gpu in machine.gpus for device in (gpu, *(gpu.mig or ()))}
    for name in traces.specs.get(SHARED_SPEC, ()):
        if name.startswith(("GPU-", "MIG-")) and name not in devices and not intent.unreadable:
            yield f"the CDI spec names {name}, which does not exist"
    with_claims = {each.pod for each in machine.workloads if intent.tenants[each.pod].has_claim}
    if len(specs := traces.specs.keys() - {SHARED_SPEC}) > len(with_claims):
        yield f"a CDI spec is left over, among {sorted(specs)}"
    yield from (f"the draft {path} is left over" for path in traces.drafts if not intent.unwritable)

    resources = set() if intent.paused else _resources_in_use(machine, intent)
    names = set(map(socket_of, resources))
    yield from (f"the socket {name} is left over" for name in sorted(traces.sockets - names))

    if (more := traces.own_descriptors - fresh.own_descriptors) > SPARE_DESCRIPTORS:
        kinds = Counter(target.partition(":[")[0] for target in traces.descriptors)
        yield f"the agent has {more} more descriptors: {dict(kinds)}"
    if traces.threads > fresh.threads + SPARE_THREADS:
        yield f"the agent has {traces.threads - fresh.threads} more threads"
    if len(traces.children) > 1:
        yield f"the agent has the child processes {traces.children}"
    if strangers := set(traces.nvml_clients) - set(traces.children) - machine.mps_daemons.keys():
        yield f"the processes {sorted(strangers)} hold NVML, and are not the agent's worker"


def socket_of(resource):
    return f"gpu-node-agent-{resource.partition('/')[2]}.sock"


def _resources_in_use(machine, intent):
    """Those of the config, and those that a handover is still waiting to end."""
    found = {intent.tenants[container.pod].resource for container in machine.workloads}
    for gpu in machine.gpus:
        for profile in (None,) if gpu.mig is None else layout_of(gpu):
            found.add(resource_of(intent.config, gpu.index, profile))
            if profile and machine.holders(gpu.index):
                found.add(MIG + profile)
        if gpu.index in intent.unreadable:  # nobody can tell that it is free, so it keeps its former name
            found |= {resource_of(config, gpu.index) for config in CONFIGS}
    return found


def _hardware_is_clean(machine, intent):
    for gpu in machine.gpus:
        if gpu.index in intent.unreadable | intent.half_made.keys():
            continue
        if _is_in_between(gpu):
            yield f"GPU {gpu.index} has the MIG devices {layout_of(gpu)}, which no layout gives it"
        if _has_empty_instance(gpu) or gpu.pending_mig is not None:
            yield f"GPU {gpu.index} has an empty MIG instance, or a pending mode"

        holders = machine.holders(gpu.index)
        if gpu.index not in LAYOUTS[intent.layout] and gpu.mig is not None:
            held = {container.shares[0].mig for container in holders}
            if not held or held != {device.uuid for device in gpu.mig}:
                yield f"GPU {gpu.index} has MIG on with {layout_of(gpu)}, for {len(held)} claims"

        has_clients = any(intent.tenants[container.pod].uses_mps for container in holders)
        may_have_mps = gpu.mig is None and (has_clients or resource_of(intent.config, gpu.index) == MPS)
        if list(machine.mps_daemons.values()).count(gpu.uuid) > may_have_mps:
            yield f"GPU {gpu.index} has an MPS daemon too many"
        if gpu.compute_mode != ComputeMode.DEFAULT and not may_have_mps:
            yield f"GPU {gpu.index} is left in exclusive mode"
