"""`gpu-agent status`."""

import asyncio
import json
import re
import socket

from agent.sim.demo.process import AgentProcess
from agent.sim.kubelet import StandInKubelet


async def test_it_shows_the_running_agent_as_a_table_and_as_json(node, gpu_agent):
    node.path(f"/dev/nvidia{node.gpus[2].minor}").unlink()
    name = "GPU_AGENT_[red]a\x1b[2J\nb"
    async with (
        StandInKubelet(node.root) as kubelet,
        AgentProcess(node.root, "--set=driver.prepareNode=false", env={name: "1"}) as agent,
    ):
        await kubelet.offered(3)
        url = await agent.url()
        table = await asyncio.to_thread(gpu_agent, "status", "--url", url)
        port = {"GPU_AGENT_HTTP__PORT": url.rpartition(":")[2]}
        script = await asyncio.to_thread(gpu_agent, "status", "--json", env=port)

    assert (table.returncode, script.returncode) == (0, 0)
    assert re.search(r"^nvidia.com/gpu +3 +4$", table.stdout, re.MULTILINE)
    assert re.search(rf"^1 .* {node.gpus[1].uuid} +on offer$", table.stdout, re.MULTILINE)
    assert re.search(rf"^2 .* {node.gpus[2].uuid} +device-node-missing$", table.stdout, re.MULTILINE)
    assert r"[red]a\x1b[2J\nb" in table.stdout
    assert "\x1b" not in table.stdout + script.stdout
    report = json.loads(script.stdout)
    assert report["driver"]["version"] == "550.90.07"
    assert any(finding["message"].startswith(name) for finding in report["findings"])
    assert report["resources"]["nvidia.com/gpu"]["available"] == 3


def test_with_no_agent_it_says_what_to_do_and_prints_no_usage(gpu_agent):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        done = gpu_agent("status", "--url", url)
    assert (done.returncode, done.stdout) == (1, "")
    [line] = done.stderr.splitlines()
    assert f"No agent answers at {url}: Connection refused." in line
    assert "doctor" in line
