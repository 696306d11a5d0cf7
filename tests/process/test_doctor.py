import json
import shutil

import pytest

from agent.sim.demo.process import AgentProcess
from agent.sim.driver.versions import DEFAULT as VERSION
from agent.sim.kubelet import StandInKubelet


@pytest.fixture
def doctor(gpu_agent):
    def run(node, **env):
        done = gpu_agent("doctor", "--json", root=node.root, env=env)
        report = json.loads(done.stdout)
        assert done.returncode == (0 if report["ok"] else 1)
        assert all(finding["message"] and finding["fix"] for finding in report["findings"])
        return report

    return run


def severities(report):
    return {finding["code"]: finding["severity"] for finding in report["findings"]}


def bind(node, bus_id, driver):
    card = node.path(f"/sys/bus/pci/devices/{bus_id}")
    card.mkdir(exist_ok=True)
    (card / "vendor").write_text("0x10de\n")
    (card / "class").write_text("0x030200\n")
    (card / "driver").unlink(missing_ok=True)
    (card / "driver").symlink_to(f"../../drivers/{driver}")


def test_a_healthy_node_is_described(make_node, doctor):
    node = make_node(platform="debian", model="t4", gpus=2)
    report = doctor(node)
    assert (report["ok"], report["findings"]) == (True, [])
    library = f"{node.library_dir}/libnvidia-ml.so.{VERSION}"
    assert report["driver"].items() >= {"version": VERSION, "root": "/", "library": library}.items()
    assert [(gpu["uuid"], gpu["name"], gpu["minor"], gpu["bus_id"]) for gpu in report["gpus"]] == [
        (gpu.uuid, "Tesla T4", gpu.minor, gpu.bus_id) for gpu in node.gpus
    ]


def test_people_get_the_gpus_and_why_each_candidate_lost(node, gpu_agent):
    node.install_libraries("535.54.03", "openshift")
    done = gpu_agent("doctor", root=node.root, env={"COLUMNS": "250"})
    assert done.returncode == 0
    for words in (node.gpus[3].bus_id, f"535.54.03, but the loaded module is {VERSION}", "No fault found."):
        assert words in done.stdout


def test_bad_usage_exits_2(gpu_agent):
    assert gpu_agent("doctor", "--no-such-flag").returncode == 2


def test_a_node_without_gpus_is_fine_even_with_libraries(make_node, doctor):
    node = make_node(gpus=0)
    node.install_libraries(VERSION)
    report = doctor(node)
    assert (report["ok"], report["driver"], severities(report)) == (True, None, {"no-gpu": "info"})


def test_nothing_is_changed_even_where_the_agent_would_mend(node, doctor):
    def files():
        paths = (path for path in node.root.rglob("*") if "gpu-sim" not in path.parts)
        return {path: path.lstat().st_mtime_ns for path in paths}

    node.install_driver(nodes=False, uvm=False)
    before = files()
    assert severities(doctor(node)) == {"device-node-missing": "error", "uvm-missing": "error"}
    assert files() == before


def installing(node):
    node.remove_driver()
    node.path("/home/kubernetes/bin/nvidia").mkdir(parents=True)


def nouveau(node):
    node.unload_module()
    bind(node, node.gpus[0].bus_id, "nouveau")


NO_DRIVER = {
    "driver-missing": lambda node: node.remove_driver(),
    "driver-installing": installing,
    "driver-incomplete": lambda node: node.path(node.library_dir / "libcuda.so.1").unlink(),
    "driver-version-mismatch": lambda node: node.load_module("570.86.15"),
    "module-not-loaded": lambda node: node.unload_module(),
    "other-driver-bound": nouveau,
    "nvml-failed": lambda node: node.crash(call="nvmlInit"),
    "platform-unsupported": lambda node: (
        node.remove_driver(),
        node.write({"/proc/sys/kernel/osrelease": "4.4.0-19041-Microsoft"}),
    ),
}


@pytest.mark.parametrize("code", NO_DRIVER)
def test_the_reason_for_having_no_driver_is_named(make_node, doctor, code):
    node = make_node(gpus=1)
    NO_DRIVER[code](node)
    report = doctor(node)
    assert (report["ok"], report["driver"], severities(report)) == (False, None, {code: "error"})


def test_a_uvm_node_that_outlasted_its_module_is_a_fault(node, doctor):
    node.load_module(uvm=False)
    assert node.path("/dev/nvidia-uvm").exists()
    assert severities(doctor(node)) == {"uvm-missing": "error"}


def test_a_gpu_that_may_not_be_opened_is_not_taken_for_broken(node, doctor):
    node.fail("nvmlDeviceGetHandleByIndex", "NO_PERMISSION", 1)
    assert severities(doctor(node)) == {"gpu-inaccessible": "error"}


def test_a_lost_gpu_is_a_fault_and_the_others_are_listed(node, doctor):
    node.lose_gpu(0)
    report = doctor(node)
    assert severities(report) == {"gpu-off-the-bus": "error"}
    assert [gpu["uuid"] for gpu in report["gpus"]] == [gpu.uuid for gpu in node.gpus[1:]]


@pytest.mark.parametrize("driver", ["vfio-pci", "nvidia"])
def test_a_card_that_nvml_does_not_list_is_a_warning(node, doctor, driver):
    bind(node, "0000:fe:00.0", driver)
    [finding] = doctor(node)["findings"]
    assert (finding["code"], finding["severity"]) == ("gpu-not-taken", "warning")
    assert f"0000:fe:00.0 is bound to {driver}" in finding["message"]


def test_a_wrong_configured_root_is_only_a_warning(node, doctor):
    report = doctor(node, NVIDIA_DRIVER_ROOT="/run/nvidia/driver")
    assert (report["driver"]["root"], severities(report)) == ("/", {"configured-root-unused": "warning"})


def test_without_proc_and_sys_nvml_picks_the_version(node, doctor):
    node.install_libraries("570.86.15")
    for directory in ("/proc", "/sys"):
        shutil.rmtree(node.path(directory))
    report = doctor(node)
    assert (report["ok"], report["driver"]["version"], len(report["gpus"])) == (True, VERSION, 4)
    assert any("does not match the loaded module" in lost["reason"] for lost in report["rejected"])


async def test_a_fault_that_the_agent_has_stored_is_a_fault_here_too(node, doctor):
    async with StandInKubelet(node.root) as kubelet, AgentProcess(node.root) as agent:
        await kubelet.offered(4)
        node.xid(2, 48)
        store = node.root / "var/lib/gpu-node-agent/health.json"
        await agent.status(lambda _: store.exists() and "xid-48" in store.read_text())
    [finding] = doctor(node)["findings"]
    assert (finding["code"], finding["device"]) == ("xid-48", node.gpus[2].uuid)
    store.write_text("")
    assert doctor(node)["findings"] == [finding]
