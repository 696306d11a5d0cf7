"""What the agent asks of the API server, and how it does without."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from agent.core.metrics import Registry
from agent.kube.api import MERGE, Api, Target
from agent.kube.errors import ApiError
from agent.kube.watch import node_watch
from agent.model.summary import SUMMARY, Summary, decode
from agent.sim.cluster.objects import RefusalError
from agent.sim.demo.process import AgentProcess
from tests.process.sharing.support import eventually

COUNT = "nvidia.com/gpu.count"
ESTABLISHED = "01"
VERSION = "nvidia.com/cuda.driver-version.full"


def all_offered(api):
    summary = decode(api.annotations[SUMMARY]) if SUMMARY in api.annotations else Summary()
    return [gpu.state for gpu in summary.gpus] == ["offered"] * 4


def keepalive_timers(pid):
    """Yield the seconds until the kernel next probes each of the process's TCP connections."""
    own = {os.path.realpath(path).rpartition("[")[2][:-1] for path in Path(f"/proc/{pid}/fd").iterdir()}
    for fields in map(str.split, Path("/proc/net/tcp").read_text().splitlines()):
        if fields[9] in own and fields[5].startswith("02:"):
            yield int(fields[5][3:], 16) / os.sysconf("SC_CLK_TCK")


async def test_an_idle_agent_only_watches_its_node_and_a_restart_writes_nothing(
    node, kubelet, api, run_agent
):
    async with run_agent(node):
        await api.reports("Serving")
        await api.reports("Passed", "GPUValidated")
        await api.labelled({COUNT: "4"})
        await api.until(lambda: all_offered(api))
    await api.until(lambda: api.open_watches == 0)
    api.requests.clear()
    api.set_labels({"nvidia.com/gfd.timestamp": "1"})

    async with run_agent(node) as agent:
        await agent.status(lambda seen: seen["ready"] and "pending" not in str(seen["checks"]))
        api.set_allocatable({"nvidia.com/gpu": "4"})
        api.set_labels({"team": "ml"})
        # Whatever it had to say about all that would come before this one answer.
        await agent.status()
        api.set_labels({COUNT: None})
        await api.labelled({COUNT: "4"})
        assert api.open_watches == 1
        assert any(seconds <= 15 for seconds in keepalive_timers(agent.process.pid))
    assert [(request.verb, request.query.get("fieldSelector"), request.body) for request in api.requests] == [
        ("list", "metadata.name=gpu-node", None),
        ("watch", "metadata.name=gpu-node", None),
        ("patch", None, {"metadata": {"labels": {COUNT: "4"}}}),
    ]


async def test_a_restart_during_an_outage_writes_nothing_afterwards(node, kubelet, api, run_agent):
    async with run_agent(node, VALIDATOR__ENABLED="false"):
        await api.reports("Serving")
        await api.reports("Healthy", "GPUHealthy")
        await api.labelled({COUNT: "4"})
        await api.until(lambda: all_offered(api))
    api.set_labels({"nvidia.com/gfd.timestamp": "1"})
    api.go_down()
    async with run_agent(node, VALIDATOR__ENABLED="false") as agent:
        await agent.status(lambda seen: seen["ready"])
        api.requests.clear()
        api.come_back()
        await api.until(lambda: api.open_watches)
        api.set_labels({COUNT: None})
        await api.labelled({COUNT: "4"})
    assert [write.body for write in api.writes] == [{"metadata": {"labels": {COUNT: "4"}}}]


async def test_nothing_is_written_about_a_node_without_gpus(make_node, api, run_agent):
    api.set_labels({"nvidia.com/gpu.deploy.device-plugin": "false"})
    async with run_agent(make_node(gpus=0), LABELLER__NODE_FEATURE="true") as agent:
        await agent.status(lambda report: report["driver_state"] == "no-gpu")
        api.end_watches()
        await api.until(lambda: sum(request.verb == "watch" for request in api.requests) >= 2)
    assert api.writes == []


async def test_gpus_are_served_through_an_outage_and_the_node_catches_up(node, kubelet, api, run_agent):
    api.go_down()
    async with run_agent(node) as agent:
        await kubelet.offered(4)
        await agent.logged(code="api-unreachable")
        api.come_back()
        await api.labelled({VERSION: "550.90.07"})
        await agent.status(lambda report: not report["findings"])

        api.go_down()
        api.set_labels({COUNT: None})
        node.install_driver("570.133.20")
        await agent.status(
            lambda seen: seen["reason"] == "serving" and seen["driver"]["version"] == "570.133.20"
        )
        api.come_back()
        await api.labelled({VERSION: "570.133.20", COUNT: "4"})
        await agent.status(lambda report: not report["findings"])


async def test_a_missing_permission_is_named_once_and_all_else_goes_on(node, kubelet, api, run_agent):
    api.forbidden.add(("patch", "nodes/status"))
    async with run_agent(node) as agent:
        await kubelet.offered(4)
        await api.labelled({COUNT: "4"})
        await api.until(lambda: sum(write.refused == 403 for write in api.writes) >= 2)
        api.forbidden.clear()
        await api.reports("Serving")
        await agent.status(lambda report: not report["findings"])
    said = [entry["message"] for entry in agent.events(code="rbac-missing")]
    assert said == ["The agent's service account needs `patch` on `nodes/status`.", "A finding has ended"]


async def test_a_broken_kubeconfig_is_explained_and_gpus_are_served(node, kubelet, tmp_path):
    kubeconfig = tmp_path / "kubeconfig"
    kubeconfig.write_text("clusters: 3")
    async with AgentProcess(node.root, env={"KUBECONFIG": str(kubeconfig), "NODE_NAME": "gpu-node"}) as agent:
        await kubelet.offered(4)
        assert str(kubeconfig) in (await agent.logged(code="api-unreachable"))["evidence"]


async def test_the_client_librarys_models_are_never_loaded(api):
    script = """
import sys, anyio
from agent.kube.transport import Transport
async def main():
    await (await Transport.open(sys.argv[1])).close()
anyio.run(main)
print(*sys.modules)
"""
    command = [sys.executable, "-c", script, api.env["KUBECONFIG"]]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()  # noqa: ASYNC221
    assert "kubernetes_asyncio.client.rest" in loaded
    assert [name for name in loaded if ".client.models." in name or ".client.api." in name] == []


async def test_a_burst_of_requests_leaves_at_most_two_connections_and_later_ones_reuse_them(api):
    def connections():
        port = f":{int(api.url.rpartition(':')[2]):04X}"
        lines = map(str.split, Path("/proc/net/tcp").read_text().splitlines())
        return {fields[1] for fields in lines if fields[2].endswith(port) and fields[3] == ESTABLISHED}

    client, node = Api(api.env["KUBECONFIG"], Registry()), Target("nodes", api.name)
    try:
        await asyncio.gather(*(client.call("get", node) for _ in range(10)))
        # A late request of the burst may take a kept connection and close it, so fewer can be left.
        await client.call("get", node)
        await eventually(lambda: 1 <= len(connections()) <= 2)
        kept = connections()
        for _ in range(5):
            await client.call("get", node)
        assert connections() == kept
    finally:
        await client.close()


@pytest.mark.parametrize(("refusals", "reported"), [(1, []), (2, [429])])
async def test_a_first_list_that_the_server_puts_off_is_no_outage(api, refusals, reported):
    client, heard, api.busy_for = Api(api.env["KUBECONFIG"], Registry()), [], refusals
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(node_watch(client, api.name, lambda _: None, heard.append).run)
        await api.until(lambda: api.open_watches)
        tasks.cancel_scope.cancel()
    await client.close()
    assert [error.status for error in heard if error] == reported


async def test_a_watch_goes_on_when_another_request_has_the_credentials_read_again(api):
    def refuse(_):
        raise RefusalError(401, "the token has expired")

    client, seen, api.admission = Api(api.env["KUBECONFIG"], Registry()), [], refuse
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(node_watch(client, api.name, seen.append, lambda _: None).run)
        await api.until(lambda: api.open_watches)
        with pytest.raises(ApiError, match="expired"):
            await client.call("patch", Target("nodes", api.name), {}, content=MERGE)
        api.set_labels({"team": "ml"})
        await eventually(lambda: "team" in seen[-1].labels)
        tasks.cancel_scope.cancel()
    await client.close()
