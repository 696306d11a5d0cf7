"""Which config is in force, and what a bad one leaves behind."""

import yaml

from agent.sim.demo.process import AgentProcess
from agent.sim.kubelet import GPU
from tests.process.sharing.support import LABEL, finds, messages, sharing

IN_FORCE, REFUSED = "gpu-node-agent/config", "gpu-node-agent/config-refused"
BAD = "version: v1\nsharing:\n  timeSlicing:\n    resources:\n    - {name: gpu, replicas: 1}\n"


def refusal(api, words):
    def found():
        return [e for e in api.events if e["reason"] == "ConfigRefused" and words in e["message"]]

    return api.until(found, f"an Event that says {words}")


async def test_the_label_picks_a_config_and_the_node_says_which(kubelet, api, configs, start):
    configs.put(default="", two=sharing(2))
    await start()
    await kubelet.offered(4)

    api.set_labels({LABEL: "two"})
    await kubelet.offered(8)
    first = await api.until(lambda: (name := api.annotations.get(IN_FORCE, "")).startswith("two@") and name)

    configs.put(default="", two=sharing(3))
    await kubelet.offered(12)
    await api.until(lambda: api.annotations[IN_FORCE] != first)

    api.set_labels({LABEL: None})
    await kubelet.offered(4)
    assert len(kubelet.registrations) == 1


async def test_the_last_good_config_outlasts_a_bad_label_a_bad_edit_and_restarts(
    kubelet, api, configs, start
):
    configs.put(default="", shared=sharing(2))
    api.set_labels({LABEL: "shared"})
    agent = await start()
    await kubelet.offered(8)
    good = await api.until(lambda: api.annotations.get(IN_FORCE))
    lists = len(kubelet.resources[GPU].lists)

    api.set_labels({LABEL: "shraed"})
    await refusal(api, "names no config. The configs are: default, shared. Did you mean shared?")
    configs.put(default="", shared=BAD)
    api.set_labels({LABEL: "shared"})
    await refusal(api, "shared:5: sharing.timeSlicing.resources[0].replicas: '1' should be")
    await api.until(lambda: "shared:5" in api.annotations.get(REFUSED, ""))
    assert len(kubelet.resources[GPU].lists) == lists

    for prepare in (lambda: None, api.go_down):
        await agent.stop()
        prepare()
        agent = await start()
        await kubelet.offered(8)
        assert (await finds(agent, "config-refused", "shared:5"))["config"] == good
        assert len(kubelet.resources[GPU].lists) == 1

    configs.put(default="", shared=sharing(3))
    await kubelet.offered(12)
    api.come_back()
    await api.until(lambda: REFUSED not in api.annotations)


async def test_a_rule_that_the_hardware_shows_to_be_wrong_is_refused_by_its_line(
    node, kubelet, api, configs, start
):
    configs.put(default=sharing(2))
    await start()
    await kubelet.offered(8)
    lists = len(kubelet.resources[GPU].lists)
    rules = "".join(f"    - {{name: gpu, replicas: 3, devices: [{n}]}}\n" for n in (1, node.gpus[1].uuid))
    configs.put(default=f"sharing:\n  timeSlicing:\n    resources:\n{rules}")
    await refusal(
        api, "default:4: sharing.timeSlicing.resources[0] and sharing.timeSlicing.resources[1] overlap"
    )
    assert len(kubelet.resources[GPU].lists) == lists


async def test_a_node_that_never_had_a_good_config_offers_nothing_until_it_has(node, kubelet, configs, start):
    configs.put(default=BAD)
    agent = await start()
    report = await agent.status(lambda report: report["injection"]["strategies"])
    assert (report["ready"], report["reason"]) == (False, "no-good-config")

    configs.put(default=sharing(2))
    await kubelet.offered(8)
    assert {len(each.devices) for each in kubelet.resources[GPU].lists} == {8}, (
        "the GPUs were first listed whole"
    )


async def test_a_plain_file_is_followed_and_its_removal_changes_nothing(node, kubelet, tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "config.yaml"
    path.write_text(yaml.safe_dump(sharing(2)))
    async with AgentProcess(node.root, env={"CONFIG_FILE": str(path)}) as agent:
        await kubelet.offered(8)
        path.write_text(yaml.safe_dump(sharing(3) | {"renameByDefault": True}))
        await kubelet.offered(12)
        await finds(
            agent, "setting-ignored", "config.yaml:1: renameByDefault", "sharing.timeSlicing.renameByDefault"
        )
        path.unlink()
        report = await finds(agent, "config-refused", "cannot be read")
        assert report["resources"][GPU]["available"] == 12


async def test_a_refused_config_turns_no_plugin_off_at_the_next_start(node, kubelet, configs, start):
    configs.put(default=sharing(2))
    agent = await start()
    await kubelet.offered(8)
    rules = [{"name": "gpu", "replicas": 3, "devices": [each]} for each in (1, node.gpus[1].uuid)]
    plugins = {"health": {"enabled": False}, "vfio": {"enabled": True, "devices": "3"}}
    configs.put(default={"sharing": {"timeSlicing": {"resources": rules}}, "agent": plugins})
    await finds(agent, "config-refused", "overlap")
    await agent.stop()

    agent = await start()
    report = await finds(agent, "config-refused", "overlap")
    assert not messages(report, "setting-ignored")
    assert "disabled" not in str(report["plugins"]["health"])


async def test_a_config_that_is_chosen_late_switches_no_api_without_its_plugin(api, kubelet, configs, start):
    configs.put(default="", claims={"agent": {"dra": {"enabled": True}, "devicePlugin": {"enabled": False}}})
    api.set_labels({LABEL: "claims"})
    api.go_down()
    agent = await start()
    await finds(agent, "node-not-read")
    await agent.status(lambda seen: seen["gpus"])
    api.come_back()
    report = await agent.status(
        lambda seen: (seen["config"] or "").startswith("claims@") and seen["resources"]
    )
    assert "next starts" in messages(report, "setting-ignored")
    await kubelet.offered(4)
