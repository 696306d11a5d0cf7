"""What an MPS client can see, change and suffer, with the control programs of four driver releases."""

import signal
import subprocess
from contextlib import contextmanager

import pytest

from agent.model.controls import UNINSTALL_LABEL
from agent.sim.driver.mps import kill_daemons
from tests.process.safety.test_offers import sandbox_of
from tests.process.sharing.support import SHARED, eventually, finds, messages, renamed, sharing
from tests.process.stand_in_runtime import CONTAINERD, runtime

OLD, SINGLE_USER, MULTI_USER, NAMESPACES = "535.261.03", "550.90.07", "570.133.20", "615.71.09"


@pytest.fixture
def driver():
    return SINGLE_USER


@pytest.fixture
def node(make_node, driver):
    return make_node(gpus=2, driver=driver)


class Client:
    """Runs the control program with only what a container would have."""

    def __init__(self, node, admission):
        self.mounts = {mount.container_path: mount for mount in admission.grant.mounts}
        self.shm = node.path(self.mounts["/dev/shm"].host_path)
        self.pipes = node.path(self.mounts["/mps/pipe"].host_path)
        self._program = node.path("/usr/bin/nvidia-cuda-mps-control")
        self._options = {"cwd": self.pipes, "env": {"CUDA_MPS_PIPE_DIRECTORY": "."}, "text": True}

    def say(self, text="", *words):
        return subprocess.run(
            [self._program, *words], input=text, capture_output=True, **self._options
        ).stdout

    @contextmanager
    def cuda(self, user):
        """Yield whether a CUDA program of this user gets a server."""
        command = [self._program, "--simulate-client", str(user)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, **self._options) as program:
            try:
                yield program.stdout.readline() == "connected\n"
            finally:
                program.kill()


async def told(api, reason, pod, words):
    def matches(event):
        return (event["reason"], event["involvedObject"]["name"]) == (reason, pod) and words in event[
            "message"
        ]

    await api.until(lambda: any(map(matches, api.events)), f"the Event {reason}")


async def test_what_a_pod_writes_stays_with_its_daemon_and_goes_with_the_last_client(
    node, kubelet, configs, start
):
    configs.put(default=renamed(2, "mps"))
    await start()
    ids = await kubelet.offered(4, SHARED)
    lists = kubelet.resources[SHARED].lists
    since = len(lists) - 1
    first, second, elsewhere = [await kubelet.admit(1, SHARED, ids=[id_]) for id_ in ids[:3]]
    writer, peer, stranger = (Client(node, each) for each in (first, second, elsewhere))
    (writer.shm / "secret").touch()
    assert [(each.shm / "secret").exists() for each in (peer, stranger)] == [True, False]
    assert writer.mounts["/mps/pipe"].read_only
    assert "Insufficient privileges" in writer.say("set_default_active_thread_percentage 100\n")
    assert "Not enough privilege" in writer.say("quit\n")

    kubelet.end(first)
    await eventually(lambda: not writer.pipes.exists())
    assert (peer.shm / "secret").exists()
    # The next pod comes at once, and gets the same replica.
    kubelet.end(second)
    successor = Client(node, await kubelet.admit(1, SHARED, ids=second.ids))
    assert list(successor.shm.iterdir()) == []
    assert successor.say("get_default_active_thread_percentage\n") == "50.0\n"
    (stranger.shm / "secret").touch()
    kubelet.end(elsewhere)
    await eventually(lambda: not (stranger.shm / "secret").exists())
    assert {device.health for listed in lists[since:] for device in listed.devices} == {"Healthy"}


async def test_a_running_program_keeps_its_daemon_through_a_failed_scan_and_lost_records(
    node, kubelet, configs, start
):
    configs.put(default=renamed(4, "mps", devices=[0]))
    agent = await start()
    await kubelet.offered(4, SHARED)
    client, [daemon] = Client(node, pod := await kubelet.admit(1, SHARED)), node.mps_daemons()
    (client.shm / "data").touch()

    def is_intact():
        with client.cuda(0) as is_connected:
            return is_connected and node.mps_daemons()[0].pid == daemon.pid and (client.shm / "data").exists()

    def asked():
        return (client.shm.parent / "log").read_text().count("Cmd:get_client_list")

    with client.cuda(0):
        await agent.stop(signal.SIGKILL)
        node.fail("nvmlDeviceGetCount", "UNKNOWN")
        agent = await start()
        await eventually(asked)
        await agent.stop(signal.SIGKILL)
        node.path("/run/gpu-node-agent/mps/v1/orders.json").unlink()
        agent = await start()
        await agent.status(lambda report: report["reason"] == "nvml-failed")
        node.clear_faults()
        await kubelet.offered(4, SHARED)
        assert is_intact()

        await agent.stop(signal.SIGKILL)
        node.path("/var/lib/gpu-node-agent/roles.json").write_text("")
        configs.put(default=renamed(8, "mps", devices=[0]))
        agent = await start()
        await agent.logged(message="The MPS daemon is up")
        assert is_intact()
    kubelet.end(pod)
    await kubelet.offered(8, SHARED)
    assert node.mps_daemons()[0].pid != daemon.pid


@pytest.mark.parametrize("driver", [NAMESPACES])
async def test_a_daemon_whose_namespaces_do_not_answer_as_expected_goes_on_without(
    node, kubelet, configs, start
):
    program = node.path("/usr/bin/nvidia-cuda-mps-control")
    program.write_bytes(program.read_bytes().replace(b",Ready,", b",Awake,"))
    configs.put(default=renamed(4, "mps", devices=[0]))
    agent = await start()
    await agent.logged(message="The MPS daemon goes on without namespaces")
    await kubelet.offered(4, SHARED)
    assert (
        Client(node, await kubelet.admit(1, SHARED)).say("get_default_active_thread_percentage\n") == "25.0\n"
    )


@pytest.mark.parametrize("driver", [OLD])
async def test_changed_limits_are_restored_and_a_failing_server_withholds(node, kubelet, api, configs, start):
    configs.put(default=renamed(4, "mps", devices=[0]))
    agent = await start()
    await kubelet.offered(4, SHARED)
    client = Client(node, await kubelet.admit(1, SHARED, pod="greedy"))
    with client.cuda(0):
        server = client.say("get_server_list\n").strip()
        places = ("default_{} {}", f"{{}} {server} {{}}")
        changes = (("active_thread_percentage", "100"), ("device_pinned_mem_limit", "0 40G"))
        client.say("".join(f"set_{place.format(*change)}\n" for place in places for change in changes))
        questions = (("active_thread_percentage", ""), ("device_pinned_mem_limit", "0"))
        asking = "".join(f"get_{place.format(*question)}\n" for place in places for question in questions)
        await eventually(lambda: client.say(asking) == "25.0\n10G\n" * 2)
    await told(api, "MpsLimitsRestored", "greedy", "100.0%")

    node.fail("cuInit", "NO_DEVICE")
    with client.cuda(1000) as is_connected:
        assert not is_connected
    report = await finds(agent, "mps-failed", "its server cannot start", "no CUDA-capable device")
    [evidence] = next(f["evidence"] for f in report["findings"] if f["code"] == "mps-failed")
    assert "Failed to start" in node.path(evidence.removeprefix("Its log is ")).read_text()
    await kubelet.offered(0, SHARED)
    await told(api, "MpsFailed", "greedy", "no CUDA-capable device")
    node.clear_faults()
    await kubelet.offered(4, SHARED)


@pytest.mark.parametrize("driver", [SINGLE_USER, MULTI_USER])
async def test_two_users_run_side_by_side_or_are_told_why_not(node, kubelet, api, configs, start, driver):
    configs.put(default=renamed(2, "mps", devices=[0]))
    await start()
    await kubelet.offered(2, SHARED)
    one, other = [Client(node, await kubelet.admit(1, SHARED, pod=name)) for name in ("one", "other")]
    with one.cuda(1000) as first, other.cuda(2000) as second:
        assert (first, second) == (True, driver == MULTI_USER)
        if not second:
            await told(api, "MpsUserWaits", "other", "user ID 2000 waits until those of user ID 1000")


@pytest.mark.parametrize("driver", [NAMESPACES])
async def test_each_client_has_a_namespace_with_its_share(node, kubelet, api, configs, start):
    block = {"failRequestsGreaterThanOne": False, "renameByDefault": True}
    configs.put(default=sharing(4, "mps", devices=[0], block=block))
    agent = await start()
    await kubelet.offered(4, SHARED)
    small, large = await kubelet.admit(1, SHARED, pod="small"), await kubelet.admit(3, SHARED)

    def shares():
        return sorted(share for daemon in node.mps_daemons() for share in daemon.namespaces.values())

    assert shares() == [(25, 10240), (75, 30720)]
    client, [daemon] = Client(node, small), node.mps_daemons()
    assert (client.pipes / "control").samefile(f"{daemon.pipe_directory}/gpu/{client.pipes.name}/control")
    assert daemon.multi_user

    # MPS changes no namespace that has a program. The GPU's other clients must not suffer for that.
    await agent.stop()
    kubelet.end(large)
    client.say(
        "", "-p", "3", "namespace", "set", client.pipes.name, "--server=gpu", "--active-thread-percentage=99"
    )
    with client.cuda(0):
        await start()
        await told(api, "MpsLimitsChanged", "small", "99")
        await eventually(lambda: shares() == [(99, 10240)])
        await kubelet.offered(4, SHARED)
    # Any line in the daemon's log wakes the agent.
    await eventually(lambda: client.say("", "-p", "3", "server", "list") and shares() == [(25, 10240)])
    await told(api, "MpsLimitsRestored", "small", "99")
    assert node.mps_daemons()[0].pid == daemon.pid
    kill_daemons(node.root)
    await eventually(lambda: client.say("", "-p", "3", "server", "list") and shares() == [(25, 10240)])


async def test_an_uninstall_waits_for_a_client_whose_record_changes(node, kubelet, api, configs, start):
    configs.put(default=renamed(2, "mps", devices=[0]))
    async with runtime(node.root, CONTAINERD, "containerd", "v2.0.4", sandboxes=(sandboxes := [])):
        agent = await start()
        await kubelet.offered(2, SHARED)
        client = await kubelet.admit(1, SHARED, pod="client", init=True)
        api.set_labels({UNINSTALL_LABEL: "true"})
        report = await finds(agent, "uninstall-waits", f"{client.uid} is a client of MPS")
        for _ in range(4):  # The holder gains and loses its name, and the uninstall may be first to see that.
            sandboxes[:] = [] if sandboxes else [sandbox_of(client, ready=True)]
            said = messages(report, "uninstall-waits")
            report = await agent.status(lambda it, said=said: messages(it, "uninstall-waits") != said)
            assert "is a client of MPS" in messages(report, "uninstall-waits")
