"""Faults act on the node through `World`, which checks the invariants whenever anything waits."""

import os
import signal
import time
from collections import Counter
from contextlib import contextmanager, suppress
from math import inf
from pathlib import Path

from agent.core.errors import AgentError
from agent.sim.node import SimNode
from tests.chaos import scenario
from tests.chaos.clients import CLAIMS, PODS, READY, Api, UnreachableError
from tests.chaos.intent import Bar, Intent
from tests.chaos.invariants.agreement import agreement, holders_kept
from tests.chaos.invariants.holders import no_disturbance, one_owner, rightly_refused, without_strays
from tests.chaos.invariants.layouts import layout_of
from tests.chaos.invariants.leaks import no_leak
from tests.chaos.invariants.offers import held_ids
from tests.chaos.invariants.safety import (
    files_kept,
    names_stay,
    no_guess,
    one_slot,
    one_use,
    stays_barred,
    stays_offered,
)
from tests.chaos.observer import Observer
from tests.e2e.harness.node import pods_held_back
from tests.e2e.harness.release import NAMESPACE
from tests.e2e.harness.shell import LAB, run
from tests.e2e.harness.waiting import PATIENCE

_POLL_SECONDS = 0.15
_NUDGE_SECONDS = 3
# Another node may be several faults behind, and each of them may fail.
_MEETING_SECONDS = 1800
# This is longer than an agent waits for its Node before it continues without it.
_WATCH_SECONDS = 5
# A kubelet pauses for up to 60 s before it watches again, and forgets its back-off 120 s after that.
_BACK_OFF_LASTS_SECONDS = 180


class ViolationError(Exception):
    """Reports broken invariants."""

    def __init__(self, sentences):
        """Take one sentence for each violation, beginning with the name of its invariant."""
        super().__init__("\n".join(sentences))
        self.sentences = sentences


def named(invariant, *arguments):
    """Evaluate an invariant, and prefix each violation with its name."""
    return [f"{invariant.__name__}: {sentence}" for sentence in invariant(*arguments)]


class World:
    """Changes the node, records the intent behind each change, and checks the invariants."""

    def __init__(self, fleet):
        self.fleet = fleet
        self.sim, self.api, self.intent = SimNode.open(Path("/")), Api(), Intent()
        self.observer = Observer(self.sim, self.api)
        self.state = Path(os.environ["KUBECONFIG"]).parent
        self.machine = self.observer.machine()
        self.cluster = self.slots = self.fresh = None
        self.offered, self.names = set(), {}
        self.tally = Counter()
        self.repairs = {}
        """This maps each lasting damage to the number of faults until its repair, and the repair."""
        self.kubelet_backs_off = False
        """Two outages came so close together that the kubelet may not hear of pods for two minutes."""
        self._outage_ended = -inf
        self._registered = set()
        self._log_read = {}
        self._waiting = {}

    # Checking

    def look(self, *, at_cluster=False):
        """Observe the node, and raise ViolationError if an invariant that must always hold is broken."""
        intent, unbound = self.intent, self.observer.unbound()
        if at_cluster:
            self.cluster = self.observer.cluster()
        self.offered, names = self.observer.offers_and_names(self.cluster if at_cluster else None)
        self.machine = machine = without_strays(self.observer.machine(), intent)
        self.slots = self.observer.slots()
        if intent.repair and intent.repair.gpu in machine.reset:
            intent.broken.discard(intent.repair.gpu)
        intent.lift_bars()
        intent.give_back_held_ids(machine, self.cluster.allocated if self.cluster else {})
        files = {path: Path(path).read_bytes() for path in intent.newer_files if os.path.exists(path)}
        if unsafe := [
            *named(one_owner, machine, intent),
            *named(no_disturbance, machine, intent),
            *named(stays_barred, machine, self.offered, intent),
            *named(stays_offered, self.offered, intent),
            *named(one_use, machine, unbound, self.offered, intent),
            *named(one_slot, machine, self.slots, intent),
            *named(no_guess, machine, self.offered, intent),
            *named(names_stay, names, self.names),
            *named(files_kept, files, intent),
        ]:
            raise ViolationError(unsafe)
        self.names |= names
        intent.may_stay_tuned &= {gpu.index for gpu in machine.gpus if gpu.power_limit_mw}
        for container in set(machine.containers) - self._registered:
            self._register(container)
        return machine

    def unsettled(self):
        """Return the violations of the invariants that must come to hold after a fault."""
        try:
            machine, cluster = self.look(at_cluster=True), self.cluster
            self._reap(cluster.pods)
            self._nudge(cluster)
            if machine.agent is None:
                return ["agreement: the agent does not run"]
            if self.slots is None:
                return ["agreement: the slots cannot be read"]
            traces = self.observer.traces(machine.agent)
            return [
                *named(agreement, machine, cluster, self.intent),
                *named(holders_kept, machine, cluster, traces, self.intent),
                *self.leaks(traces),
            ]
        except (UnreachableError, OSError) as error:
            return [f"agreement: {error}"]

    def tend_pods(self):
        """Do for refused and waiting pods what `unsettled` does, in a wait during which nothing settles."""
        self._reap(self.observer.pods())
        self._nudge(self.observer.cluster())

    def leaks(self, traces):
        return named(no_leak, self.machine, self.slots, traces, self.fresh or traces, self.intent)

    def measure_agent(self):
        """Record the idle agent's descriptors and threads, as the baseline for leaks."""
        samples = [self.settle() or self.observer.traces(self.machine.agent) for _ in range(3)]
        self.fresh = min(samples, key=lambda traces: traces.own_descriptors + traces.threads)

    def settle(self):
        """Wait until every invariant holds twice in a row. Once could be a node that has yet to react."""
        deadline, calm, took = time.monotonic() + PATIENCE, 0, 0
        while calm < 2:
            time.sleep(max(_POLL_SECONDS, took))  # On a busy machine, leave the node some CPU time.
            began = time.monotonic()
            calm = 0 if (found := self.unsettled()) else calm + 1
            took = min(1, time.monotonic() - began) if found else 0
            if found and time.monotonic() > deadline:
                raise ViolationError(found)
        if failures := self._new_tracebacks():
            raise ViolationError(failures)
        readable = (gpu for gpu in self.machine.gpus if gpu.index not in self.intent.unreadable)
        self.intent.last_readable |= {gpu.index: layout_of(gpu) or () for gpu in readable}
        self.bar_what_is_withheld()

    def bar_what_is_withheld(self):
        """From now on, check at each observation that the withheld GPUs are not offered."""
        held = held_ids(self.machine, self.cluster)
        for index in self.intent.withheld:
            pods = frozenset(container.pod for container in self.machine.holders(index))
            ids = (id_ for id_, gpu in held.items() if gpu == index and gpu not in self.intent.faulty)
            self.intent.bars[index] = Bar(pods, frozenset(ids))

    def withhold_all(self, cause):
        """Wait until no free device is offered.

        Use it where the agent serves nothing, and so cannot settle.
        """
        self.intent.all_withheld = True
        held = held_ids(self.machine, self.cluster).keys()
        self.until(f"no free device to be on offer {cause}", lambda: self.offered <= held)
        self.bar_what_is_withheld()

    @contextmanager
    def offers_steady(self):
        """Check in the block that the device plugin withdraws nothing."""
        self.settle()
        self.intent.steady = frozenset(each for each in self.offered if each[0] not in scenario.DRA)
        try:
            yield
        finally:
            self.intent.steady = frozenset()

    def meet(self):
        """Wait until the other nodes have come as far."""
        self.fleet.advance()
        self.until("the other nodes", self.fleet.has_caught_up, _MEETING_SECONDS)

    def watch(self, seconds=_WATCH_SECONDS):
        """Check the invariants for a few seconds, to see that something does not happen."""
        end = time.monotonic() + seconds
        self.until("time to pass", lambda: time.monotonic() > end)

    def until(self, what, is_so, seconds=PATIENCE):
        deadline = time.monotonic() + seconds
        while True:
            self.look()
            with suppress(UnreachableError):
                if is_so():
                    return
            if time.monotonic() > deadline:
                raise ViolationError([f"agreement: gave up waiting for {what}"])
            time.sleep(_POLL_SECONDS)

    def agent_logs(self):
        return sorted(Path("/var/log/pods").glob(f"{NAMESPACE}_*/*/*.log"), key=os.path.getmtime)

    def await_logged(self, words):
        """Wait until the running agent has logged these words.

        This only tracks progress; no check uses it.
        """
        self.until(f"the agent to log '{words}'", lambda: words in self.agent_log())

    def agent_log(self):
        logs = Path("/var/log/pods").glob(f"{NAMESPACE}_{self.machine.agent.pod}_*/agent/*.log")
        return max(logs, key=lambda path: int(path.stem)).read_text(errors="replace")

    def _new_tracebacks(self):
        """Find new tracebacks in the log. The supervisor hides a plugin's crash from all other checks."""
        found = []
        with suppress(FileNotFoundError):
            for path in self.agent_logs():
                with path.open("rb") as log:
                    log.seek(self._log_read.get(path, 0))
                    text, self._log_read[path] = log.read().decode(errors="replace"), log.tell()
                if "Traceback" in text:
                    found.append(f"agreement: the agent logged {text[text.index('Traceback') :][:6000]}")
        return found

    # Pods

    def delete_pods(self, names):
        """Delete these pods, without waiting for them to end."""
        for tenant in [self.intent.tenants[name] for name in names]:
            if tenant.evicted or not tenant.dismissed:
                force = "?gracePeriodSeconds=0" if tenant.habit == "forced" else ""
                pod = self.api.call("DELETE", f"{PODS}/{tenant.name}{force}")
                tenant.dismissed, tenant.evicted = True, False
                tenant.forgotten = not (pod and pod["metadata"].get("deletionGracePeriodSeconds"))

    def drain(self, names):
        """Delete these pods, and wait until they have ended."""
        self.delete_pods(names := set(names))

        def gone():
            running = {container.pod for container in self.machine.containers}
            return not names & (running | self.observer.pods().keys())

        self.until(f"{sorted(names)} to end", gone)
        self.look()

    def expect_evictions(self, names):
        for tenant in (self.intent.tenants[name] for name in names):
            tenant.evicted = tenant.evicted or not tenant.dismissed
            tenant.dismissed = True

    def new_name(self, kind):
        return f"{self.fleet.prefix}-{len(self.intent.tenants)}-{kind}"

    def asking_for(self, *prefixes):
        return [each.name for each in self.intent.tenants.values() if each.resource.startswith(prefixes)]

    def mps_clients(self):
        return [tenant.name for tenant in self.intent.tenants.values() if tenant.uses_mps]

    def needing_the_module(self):
        """Return the pods that have a MIG instance or a daemon, or wait for one."""
        return [*self.asking_for(scenario.MIG, scenario.PARTITION, scenario.CHANNEL), *self.mps_clients()]

    def containers_of(self, pod):
        return [container for container in self.machine.containers if container.pod == pod]

    def require_finished_root(self, container):
        """Check a container that started while the agent ran.

        This shows that the NRI plugin is registered.
        """
        if not container.mark_of_finishing.exists():
            raise ViolationError([f"agreement: the root of {container.pod} was not finished"])

    def _register(self, container):
        """Count a container that is seen for the first time, and give a busy one its process in NVML."""
        self._registered.add(container)
        tenant = self.intent.tenants[container.pod]
        self.tally[
            f"containers with {tenant.resource if tenant.has_claim else 'a device of the plugin'}"
        ] += 1
        if tenant.habit == "busy":
            [share] = container.shares
            uuids = [device.uuid for device in self.machine.gpus[share.gpu].mig or ()]
            kind = "mps" if share.mps_daemon else "compute"
            with suppress(AgentError):  # the GPU is lost, or the container has ended
                self.sim.add_process(
                    share.gpu, container.pid, mig=share.mig and uuids.index(share.mig), kind=kind
                )

    def _reap(self, pods):
        """Delete the pods that the kubelet refused, such as those bound just before a change shows."""
        ran = {container.pod for container in self._registered if container.pid not in self.intent.killed}
        for name, pod in pods.items():
            if pod["status"]["phase"] == "Failed" and not self.intent.tenants[name].dismissed:
                self.delete_pods([name])
                self.tally["pods refused at admission"] += 1
                if name in ran:
                    raise ViolationError([f"no_disturbance: {name} ran, and has failed: {pod['status']}"])
                if wrong := named(rightly_refused, pod["status"], self.intent.tenants[name], self.intent):
                    raise ViolationError(wrong)

    def _nudge(self, cluster):
        """Annotate pods that wait for a claim, so that the kubelet retries now and not in a minute."""
        now = time.monotonic()
        for name, pod in cluster.pods.items():
            tenant = self.intent.tenants[name]
            if not (tenant.has_claim and pod["spec"].get("nodeName")) or tenant.dismissed:
                continue
            if self.containers_of(name):
                self._waiting.pop(name, None)
            elif now > self._waiting.setdefault(name, now) + _NUDGE_SECONDS:
                del self._waiting[name]
                [used] = pod["status"]["resourceClaimStatuses"]
                claim = self.api.call("GET", f"{CLAIMS}/{used['resourceClaimName']}")
                [result] = claim["status"]["allocation"]["devices"]["results"]
                if result["device"] in cluster.slices or tenant.resource == scenario.CHANNEL:
                    self.api.annotate({"nudged": str(now)}, f"{PODS}/{name}")
                else:
                    self.delete_pods([name])
                    self.tally["claims whose device was withdrawn first"] += 1

    # The node's parts

    def kill(self, container):
        self.intent.killed.add(container.pid)
        with suppress(ProcessLookupError):
            os.kill(container.pid, signal.SIGKILL)

    def crash_agent(self):
        self.kill(agent := self.machine.agent)
        self.await_new_agent(agent)

    def await_new_agent(self, old):
        self.until("a new agent", lambda: self.machine.agent not in (None, old))

    @contextmanager
    def without(self, component):
        run(LAB / "node", "inside", self.state, "stop", component)
        try:
            yield
        finally:
            run(LAB / "node", "inside", self.state, "start", component)

    @contextmanager
    def held_ids_before_pods(self):
        """Let a kubelet that restarts in the block learn of its pods only once it has their IDs again."""
        held = held_ids(self.machine, self.cluster).keys() & self.offered
        with pods_held_back(self.state):
            yield
            self.until("the held IDs to be healthy at the new kubelet", lambda: held <= self.offered)

    @contextmanager
    def without_apiserver(self):
        """Stop the API server for the block. Every node must do this, and only the first has one."""
        self.meet()
        self.kubelet_backs_off = time.monotonic() < self._outage_ended + _BACK_OFF_LASTS_SECONDS
        if self.fleet.is_first:
            run(LAB / "node", "inside", self.state, "stop", "apiserver")
        try:
            self.meet()
            yield
            self.meet()
        finally:
            # This starts it. The lab's own `start` would run kubectl five times a second until it is ready.
            (self.state / "held/apiserver").unlink(missing_ok=True)
            self.api.reconnect()
            self._outage_ended = time.monotonic()
        self.meet()
        self.await_apiserver()

    def await_apiserver(self):
        self.until("the API server", lambda: self.api.call("GET", READY) and self.observer.node())

    def agent_address(self):
        pod = self.api.call("GET", f"/api/v1/namespaces/{NAMESPACE}/pods/{self.machine.agent.pod}")
        return pod["status"]["podIP"], 9400

    def metadata(self):
        return self.observer.node()["metadata"]

    def exclude(self, *indices, by_index=False):
        self.intent.excluded = set(indices)
        self.intent.lift_bars()
        terms = ",".join(str(index) if by_index else self.machine.gpus[index].uuid for index in indices)
        self.api.annotate({"gpu-node-agent/exclude": terms or None})

    def pause(self, paused):
        self.intent.paused = paused
        self.intent.lift_bars()
        self.api.label({scenario.PAUSE_LABEL: "false" if paused else None})

    def pass_through(self, *indices):
        self.intent.for_vms = set(indices)
        self.intent.passed_through &= self.intent.for_vms
        self.api.annotate({scenario.VFIO_DEVICES: ",".join(map(str, indices)) or None})

    def choose_config(self, name, *, repairs_act=False):
        self.intent.config, self.intent.repairs_act = name, repairs_act
        self.intent.lift_bars()
        self.api.label({scenario.CONFIG_LABEL: self.intent.config_file})

    def choose_layout(self, name):
        self.intent.layout = name
        self.api.label({scenario.LAYOUT_LABEL: name})

    def repair(self, *what):
        """Run these pending repairs now, before they are due."""
        for key in what:
            if key in self.repairs:
                self.repairs.pop(key)[1]()
                self.intent.lift_bars()
