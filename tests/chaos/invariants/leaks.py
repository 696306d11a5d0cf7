"""This invariant finds what the agent has left behind. All of it must go after each fault."""

from collections import Counter

from agent.sim.state import ComputeMode
from tests.chaos.invariants.layouts import has_empty_instance, is_in_between, layout_of
from tests.chaos.scenario import CONFIGS, LAYOUTS, MIG, MPS, SHARED_SPEC, VM, resource_of, socket_of

# An agent may have this many more than the campaign's first agent had before any fault.
SPARE_DESCRIPTORS, SPARE_THREADS = 3, 1
# It may have this many on top while its port is flooded, or while a path hangs.
MAX_CONNECTIONS, HUNG_THREADS = 64, 1


def no_leak(machine, slots, traces, fresh, intent):
    """Check for leftovers on the node and in the agent. `fresh` has the agent's traces before any fault."""
    yield from _hardware_is_clean(machine, intent)
    if machine.imex_daemon and not machine.members:
        yield "an IMEX daemon runs, for no pod"
    yield from (f"the node still holds the slot {name}" for name in slots.held)

    devices = {device.uuid for gpu in machine.gpus for device in (gpu, *(gpu.mig or ()))}
    for name in traces.specs.get(SHARED_SPEC, ()):
        if name.startswith(("GPU-", "MIG-")) and name not in devices and not intent.unreadable:
            yield f"the CDI spec names {name}, which does not exist"
    with_claims = {each.pod for each in machine.containers if intent.tenants[each.pod].has_claim}
    if len(specs := traces.specs.keys() - {SHARED_SPEC}) > len(with_claims):
        yield f"a CDI spec is left over, among {sorted(specs)}"
    yield from (f"the draft {path} is left over" for path in traces.drafts if not intent.unwritable)

    names = set(map(socket_of, _resources_in_use(machine, intent)))
    yield from (f"the socket {name} is left over" for name in sorted(traces.sockets - names))

    if (
        more := traces.own_descriptors - fresh.own_descriptors
    ) > SPARE_DESCRIPTORS + MAX_CONNECTIONS * intent.flooded:
        kinds = Counter(target.partition(":[")[0] for target in traces.descriptors)
        yield f"the agent has {more} more descriptors: {dict(kinds)}"
    if traces.threads > fresh.threads + SPARE_THREADS + HUNG_THREADS * intent.path_hangs:
        yield f"the agent has {traces.threads - fresh.threads} more threads"
    if len(set(traces.children) - machine.daemons) > 1:
        yield f"the agent has the child processes {traces.children}"
    if strangers := set(traces.nvml_clients) - set(traces.children) - machine.daemons:
        yield f"the processes {sorted(strangers)} hold NVML, and are not the agent's worker"


def _resources_in_use(machine, intent):
    """Return the config's resources, and those that a handover is still waiting to end."""
    found = {intent.tenants[container.pod].resource for container in machine.workloads}
    found |= {VM} if intent.for_vms else set()
    for gpu in machine.gpus:
        for profile in (None,) if gpu.mig is None else layout_of(gpu):
            found.add(resource_of(intent.config, gpu.index, profile))
            if profile and machine.holders(gpu.index):
                found.add(MIG + profile)
        if gpu.index in intent.unreadable:  # It may not be free, so it keeps its former resource.
            found |= {resource_of(config, gpu.index) for config in CONFIGS}
            found |= {MIG + profile for profile in intent.last_readable.get(gpu.index, ())}
    return found


def _hardware_is_clean(machine, intent):
    for gpu in machine.gpus:
        if gpu.index in intent.unreadable | intent.half_made.keys():
            continue
        if is_in_between(gpu):
            yield f"GPU {gpu.index} has the MIG devices {layout_of(gpu)}, which no layout gives it"
        if has_empty_instance(gpu) or gpu.pending_mig is not None:
            yield f"GPU {gpu.index} has an empty MIG instance, or a pending mode"

        holders = machine.holders(gpu.index)
        if gpu.index not in LAYOUTS[intent.layout] and gpu.mig is not None:
            held = {container.shares[0].mig for container in holders}
            if not held or held != {device.uuid for device in gpu.mig}:
                yield f"GPU {gpu.index} has MIG on with {layout_of(gpu)}, for {len(held)} claims"

        has_clients = any(intent.tenants[container.pod].uses_mps for container in holders)
        is_for_mps = resource_of(intent.config, gpu.index) == MPS and gpu.index not in machine.unbound
        may_have_mps = gpu.mig is None and (has_clients or is_for_mps)
        if list(machine.mps_daemons.values()).count(gpu.uuid) > may_have_mps:
            yield f"GPU {gpu.index} has an MPS daemon too many"
        if gpu.compute_mode != ComputeMode.DEFAULT and not may_have_mps:
            yield f"GPU {gpu.index} is left in exclusive mode"
