"""The services that read and write the Node on their own, in this process."""

import asyncio

import anyio
import pytest

from agent.core.findings import Findings
from agent.core.metrics import Registry
from agent.core.reconcile import Backoff, until
from agent.host.tree import Host
from agent.kube.api import Api
from agent.kube.clock import ServerClock
from agent.model import problems
from agent.model.claims import Schedulable
from agent.model.inventory import DriverState, Snapshot
from agent.model.node import Condition, Event, Subject, Wish
from agent.node.events import EventSender
from agent.node.follow import watch_into
from agent.node.status import DRIVER_LABEL, NodeStatus
from agent.node.writer import NodeWriter
from agent.settings.core import Settings
from agent.sim.cluster.objects import RefusalError
from agent.state.offers import Offer, Offers
from agent.state.shared import State

KEY = "gpu-node-agent/test"
CONDITIONS = {"GPUReady": Condition(True, "Serving", "")}
THEIRS = {"key": "theirs", "effect": "NoSchedule"}


@pytest.fixture
async def start(api, monkeypatch, tmp_path):
    monkeypatch.setenv("no_proxy", api.env["no_proxy"])
    monkeypatch.setattr(Backoff, "next", lambda _: 0.01)
    client, tasks = Api(api.env["KUBECONFIG"], Registry()), []

    def run(name=api.name, *, status=False):
        state = State(Settings())
        watch = watch_into(state, client, name, anyio.Event())
        services = (
            watch.run(),
            NodeWriter(state, client, watch).run(),
            EventSender(state, client).run(),
            *([NodeStatus(state, Host(tmp_path), ServerClock()).run()] if status else []),
        )
        tasks.extend(map(asyncio.create_task, services))
        return state

    yield run
    for task in tasks:
        task.cancel()
    ends = await asyncio.gather(*tasks, return_exceptions=True)
    await client.close()
    assert [end for end in ends if not isinstance(end, asyncio.CancelledError)] == []


async def finding(state, code):
    def found():
        return [each for each in state.findings.current.all if each.code == code]

    assert await until(found, 30)
    return found()[0]


def asked(api, verb):
    return [request for request in api.requests if request.verb == verb]


async def test_a_watch_resumes_from_its_bookmark_and_lists_again_on_410(api, start):
    state = start()
    await api.until(lambda: api.open_watches)
    version = api.bookmark()
    api.end_watches()
    await api.until(lambda: len(asked(api, "watch")) == 2)
    query = asked(api, "watch")[1].query
    assert (query["resourceVersion"], query["allowWatchBookmarks"]) == (version, "true")
    assert 300 <= int(query["timeoutSeconds"]) <= 600
    assert len(asked(api, "list")) == 1

    with state.bus.subscribe(Findings) as findings:
        api.forget_history()
        api.set_labels({"missed": "yes"})
        await api.until(lambda: len(asked(api, "watch")) == 4)
        assert await findings.wait() == []
    assert (len(asked(api, "list")), state.node.current.labels) == (2, {"missed": "yes"})


async def test_an_outage_is_one_finding_however_many_requests_fail(api, start):
    state = start()
    await api.until(lambda: api.open_watches)
    api.go_down()
    await finding(state, "api-unreachable")
    state.wishes.wish("test", Wish({KEY: "1"}))
    await api.until(lambda: len(api.writes) >= 2)
    assert len(state.findings.current.all) == 1


async def test_a_wrong_node_name_is_explained(start):
    found = await finding(start("typo"), "api-refused")
    assert found.evidence == ("there is no Node named typo; check NODE_NAME",)


async def test_without_a_watch_each_write_is_still_made_once(api, start, monkeypatch):
    monkeypatch.setattr(Backoff, "next", lambda _: 3600)
    monkeypatch.setattr("agent.node.writer._ECHO_SECONDS", 0.01)
    api.forbidden.add(("watch", "nodes"))
    state = start()
    state.wishes.wish("test", Wish({KEY: "1"}, conditions=CONDITIONS))
    await api.reports("Serving")
    assert [write.resource for write in api.writes] == ["nodes", "nodes/status"]
    assert "`watch` on `nodes`" in (await finding(state, "rbac-missing")).message


async def test_a_watch_that_lags_brings_no_consumed_request_back(api, start, monkeypatch):
    monkeypatch.setattr("agent.node.writer._ECHO_SECONDS", 0.01)
    api.set_annotations({KEY: "do it"})
    state, seen = start(), []
    await api.until(lambda: api.open_watches)
    with api.watches_lagging():
        api.set_labels({"theirs": "1"})
        state.wishes.wish("test", Wish(consumed_annotations={KEY: "do it"}))
        assert await until(lambda: KEY not in state.node.current.annotations, 30)
        state.wishes.wish("test", Wish())
        state.node.feeds(lambda: seen.append(state.node.current.annotations.get(KEY)))
    api.set_annotations({KEY: "again"})
    assert await until(lambda: state.node.current.annotations.get(KEY) == "again", 30)
    assert seen == ["again"]


async def test_a_refused_condition_does_not_hold_up_a_label(api, start, monkeypatch):
    monkeypatch.setattr(Backoff, "next", lambda _: 3600)
    api.forbidden.add(("patch", "nodes/status"))
    state = start()
    state.wishes.wish("test", Wish(conditions=CONDITIONS))
    await finding(state, "rbac-missing")
    state.wishes.wish("test", Wish({KEY: "1"}, conditions=CONDITIONS))
    await api.labelled({KEY: "1"})


def refuse(api, condition, status, reason):
    def admission(request):
        if condition(request):
            raise RefusalError(status, reason)

    api.admission = admission


async def test_a_refused_key_blocks_only_itself_and_is_named(api, start):
    labels, bad = {f"{KEY}-{n}": "1" for n in range(8)}, f"{KEY}-bad"
    api.set_taints([THEIRS])
    refuse(
        api,
        lambda request: request.resource == "nodes/status" and "Barred" in str(request.body),
        403,
        "not that one",
    )
    state = start()
    wish = Wish(
        labels | {bad: "not valid"},
        conditions=CONDITIONS | {"Barred": Condition(True, "", "")},
        taints={bad: "not valid either"},
        lifted_taints=frozenset(["theirs"]),
    )
    state.wishes.wish("test", wish)
    await finding(state, "api-refused")
    assert (api.labels, api.condition()["reason"], api.taints) == (labels, "Serving", [])
    assert [
        each.message.removeprefix("The API server refuses to change ") for each in state.findings.current.all
    ] == [
        f"the label {bad} on the Node: Node is invalid: {bad}=not valid",
        "the condition Barred on the Node: not that one",
        f"the taint {bad} on the Node: Node is invalid: {bad}=not valid either",
    ]

    state.wishes.wish("test", Wish({bad: "valid"}))
    await api.until(lambda: api.labels == {bad: "valid"})
    assert await until(lambda: not state.findings.current.all, 30)


async def test_a_label_whose_removal_is_refused_is_removed_later(api, start):
    state = start()
    state.wishes.wish("test", Wish({KEY: "1"}))
    await api.labelled({KEY: "1"})
    refuse(api, lambda request: KEY in request.body["metadata"].get("labels", ()), 403, "it stays")
    state.wishes.wish("test", Wish({f"{KEY}-new": "1"}))
    await api.labelled({KEY: "1", f"{KEY}-new": "1"})
    refuse(api, lambda _: False, 0, "")
    await api.labelled({KEY: None})


@pytest.mark.parametrize(("status", "code"), [(403, "api-refused"), (500, "api-failed")])
async def test_a_webhook_that_stops_all_labels_stops_no_condition_and_is_asked_little(
    api, start, monkeypatch, status, code
):
    monkeypatch.setattr(Backoff, "next", lambda _: 3600)
    refuse(api, lambda request: request.resource == "nodes", status, "the webhook's reason")
    state = start()
    state.wishes.wish("test", Wish({f"{KEY}-{n}": "1" for n in range(30)}, conditions=CONDITIONS))
    assert (await finding(state, code)).evidence == ("the webhook's reason",)
    assert [write.resource for write in api.writes] == ["nodes", "nodes", "nodes/status"]
    assert api.condition()["reason"] == "Serving"


async def test_an_old_heartbeat_is_renewed_at_once_and_then_now_and_again(api, start, monkeypatch):
    long_ago = "2020-01-01T00:00:00Z"
    times = {"lastHeartbeatTime": long_ago, "lastTransitionTime": long_ago}
    kept = [{"type": kind, "status": "True", "reason": "Serving", **times} for kind in ("GPUReady", "Unsaid")]
    api.change({"status": {"conditions": kept}})
    monkeypatch.setattr("agent.node.writer.random.uniform", lambda *_: 0.01)
    start().wishes.wish("test", Wish(conditions=CONDITIONS))
    await api.until(lambda: sum(write.resource == "nodes/status" for write in api.writes) >= 3)
    assert api.condition()["lastHeartbeatTime"] > api.condition()["lastTransitionTime"] == long_ago
    assert api.condition("Unsaid")["lastHeartbeatTime"] == long_ago


async def test_the_start_up_taint_waits_for_the_first_cuda_checks(api, start):
    api.set_taints([THEIRS])
    state = start(status=True)
    state.settings.set(Settings.model_validate({"readiness": {"startup_taint": "theirs"}}))
    pending = Offer("GPU-2", "GPU-2", None, withheld=(problems.CUDA_CHECK_PENDING.found(device="GPU-2"),))
    state.plugins.update("dra", serving=frozenset(["gpu"]))
    state.inventory.set(Snapshot(DriverState.READY))
    state.schedulable.set(Schedulable(frozenset(["GPU-1"])))
    state.offers.set(Offers({"gpu": (checked := Offer("GPU-1", "GPU-1", None), pending)}))
    await api.reports("Serving")
    assert state.wishes.current.by_owner["agent"].lifted_taints == frozenset()
    state.offers.set(Offers({"gpu": (checked,)}))
    await api.until(lambda: not api.taints)


async def test_the_driver_label_is_true_at_once_while_the_condition_waits_out_its_grace_period(
    api, start, monkeypatch
):
    monkeypatch.setattr("agent.node.status._GRACE_SECONDS", 3600)
    api.set_labels({DRIVER_LABEL: "released"})
    state = start(status=True)
    state.plugins.update("device_plugin", serving=frozenset())
    state.inventory.set(Snapshot(DriverState.READY))
    await api.labelled({DRIVER_LABEL: "ready"})
    assert state.wishes.current.by_owner["agent"].conditions == {}


async def test_a_start_that_waited_for_the_api_server_gets_its_grace_period_afterwards(
    api, start, monkeypatch
):
    """DRA serves only once its slices are confirmed, and the Node is the first thing to be read."""
    clock = [0]
    monkeypatch.setattr("agent.node.status.monotonic", lambda: clock[0])
    api.go_down()
    state = start(status=True)
    state.plugins.update("dra", serving=frozenset())
    state.inventory.set(Snapshot(DriverState.READY))
    await finding(state, "api-unreachable")
    clock[0] = 60
    api.come_back()
    await api.labelled({DRIVER_LABEL: "ready"})
    assert state.wishes.current.by_owner["agent"].conditions == {}
    await api.until(lambda: api.open_watches)
    clock[0] = 120
    await api.reports("Starting")


@pytest.mark.parametrize(("steady_after", "spread"), [(-1, 10), (3600, 0)])
async def test_only_a_watch_that_was_working_is_spread_out_when_it_breaks(
    api, start, monkeypatch, steady_after, spread
):
    asked_for = []
    monkeypatch.setattr("agent.kube.watch._STEADY_SECONDS", steady_after)
    monkeypatch.setattr("agent.kube.watch.random.uniform", lambda _, most: asked_for.append(most) or 0)
    start()
    await api.until(lambda: api.open_watches)
    api.end_watches()
    await api.until(lambda: len(asked(api, "watch")) == 2)
    assert asked_for == [spread]


async def test_a_taint_that_somebody_adds_meanwhile_survives(api, start):
    state = start()
    api.set_taints([THEIRS | {"key": "starting"}])
    await api.until(lambda: api.open_watches)
    # In one turn of the loop, so that the writer acts on the old list.
    state.wishes.wish("test", Wish(lifted_taints=frozenset(["starting"])))
    api.set_taints([*api.taints, THEIRS])
    await api.until(lambda: api.taints == [THEIRS])
    assert [write.refused for write in api.writes] == [422, None]
    assert state.findings.current.all == ()


async def test_an_invalid_taint_is_reported(start):
    state = start()
    state.wishes.wish("test", Wish(taints={KEY: "not valid"}))
    assert "not valid" in (await finding(state, "api-refused")).evidence[0]


async def test_the_agent_stands_back_from_a_writer_that_keeps_undoing_it(api, start):
    state = start()
    state.wishes.wish("test", Wish({KEY: "ours"}))
    for _ in range(6):
        await api.labelled({KEY: "ours"})
        api.set_labels({KEY: "theirs"})
    assert KEY in (await finding(state, "node-contested")).message
    assert len(api.writes) == 6


async def test_events_outlast_an_outage_and_an_expired_one_is_made_anew(api, start):
    state, event = start(), Event("Xid", "bad\x1b[0m " + "x" * 2000, warning=True)
    await api.until(lambda: api.open_watches)
    api.go_down()
    state.events.post(event)
    await api.until(lambda: asked(api, "create"))
    api.come_back()
    [sent] = await api.until(lambda: api.events)
    assert (sent["type"], len(sent["message"]), "\x1b" in sent["message"]) == ("Warning", 1024, False)

    state.events.post(Event("Next", ""))
    await api.until(lambda: len(api.events) == 2)
    api.objects["events"].clear()
    state.events.post(event)
    await api.until(lambda: [each["count"] for each in api.events] == [1])


async def test_an_event_for_a_pod_whose_namespace_is_being_deleted_is_dropped_quietly(api, start):
    state = start()
    api.terminating.add("going")
    with state.bus.subscribe(Findings) as findings:
        for namespace in ("going", "staying"):
            state.events.post(Event("Xid", "", pod=Subject(namespace, "trainer")))
        await api.until(lambda: api.events)
        assert await findings.wait() == []
    assert [write.refused for write in api.writes] == [403, None]


async def test_an_errors_event_waits_behind_no_storm_and_outlasts_one(api, start, monkeypatch):
    monkeypatch.setattr("agent.node.events._SECONDS_EACH", 3600)
    state = start()

    def storm():
        for n in range(300):
            state.events.post(Event("Routine", str(n), warning=True))

    storm()
    await api.until(lambda: len(api.events) == 25)
    state.events.post(Event.of(problems.GPU_FAILED.found()))
    storm()
    await api.until(lambda: len(api.events) == 26)
    assert api.events[-1]["reason"] == "GpuFailed"


async def test_an_event_that_the_server_keeps_failing_holds_up_no_other(api, start):
    refuse(api, lambda request: request.namespace == "hooked", 500, "failed calling webhook")
    state = start()
    for namespace in ("hooked", "plain"):
        state.events.post(Event("Xid", "", pod=Subject(namespace, "trainer")))
    [sent] = await api.until(lambda: api.events)
    assert sent["metadata"]["namespace"] == "plain"


async def test_a_watch_whose_bookmarks_stop_is_taken_for_dead(api, start, monkeypatch):
    monkeypatch.setattr("agent.kube.watch.SILENT_SECONDS", 0.05)
    start()
    await api.until(lambda: api.open_watches)
    api.bookmark()
    await api.until(lambda: len(asked(api, "watch")) == 2)
    assert len(asked(api, "list")) == 2
