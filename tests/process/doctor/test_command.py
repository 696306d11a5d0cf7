"""The command itself: on copies of a host, under a hanging driver, and with --bundle."""

import io
import json
import os
import shlex
import shutil
import stat
import subprocess
import sys
import tarfile

import anyio
import pytest

from agent.doctor.diagnosis import diagnose
from agent.recording.format import parse
from agent.sim.breakages import apply
from agent.sim.demo.process import clean_environment
from agent.sim.host.runtimes import PACKAGED_TOOLKIT
from tests.process.doctor.reading import codes, skipped, told
from tests.process.sharing.support import eventually


def test_a_user_breaks_a_node_and_follows_the_fix(node, gpu_agent):
    broken = gpu_agent("sim", "break", node.root, "not-the-default")
    command = shlex.split(broken.stdout.partition("gpu-agent ")[2])
    done = gpu_agent(*command)
    assert done.returncode == 1
    assert "error strategy-not-honoured" in done.stdout
    assert "kubelet" in done.stdout.partition("SKIPPED")[2]

    assert gpu_agent("sim", "runtime", node.root, "k3s", "--nvidia=default").returncode == 0
    done = gpu_agent(*command)
    assert (done.returncode, "1 warning, but nothing stops this agent." in done.stdout) == (0, True)


async def test_a_copy_of_a_host_is_judged_by_what_it_has(node, look, tmp_path):
    class Copy:
        root = tmp_path / "copy"

    apply(node, "toolkit-root")
    # Without the simulator's own state, its NVML finds no kernel, as NVIDIA's would not on a laptop.
    await anyio.run_process(["cp", "-a", node.root, Copy.root])
    shutil.rmtree(Copy.root / "var/lib/gpu-sim")
    whole = await look(Copy)
    assert (codes(whole), "NVML" in skipped(whole)) == ("toolkit-root-wrong", True)
    assert [(gpu.uuid, gpu.name) for gpu in whole.snapshot.gpus] == [
        (gpu.uuid, gpu.name) for gpu in node.gpus
    ]

    for directory in ("proc", "sys", "dev", "run"):
        shutil.rmtree(Copy.root / directory)
    disk = await look(Copy)
    assert codes(disk) == "toolkit-root-wrong"
    assert skipped(disk) >= {"NVML", "kernel module", "device nodes"}

    shutil.rmtree(Copy.root / "usr")
    configs = await look(Copy)
    assert codes(configs) == "gpus-leak no-gpu"
    assert skipped(configs) >= {"GPUs and their driver", "runtime binaries"}


async def test_without_nvml_no_library_of_the_host_is_loaded(node, look):
    node.crash()
    assert codes(await look(node, nvml=False)) == ""


def test_a_driver_that_hangs_is_a_finding_and_no_worker_is_left(make_node, doctor):
    node = make_node(model="t4", gpus=8)
    apply(node, "leak")
    node.hang(call="nvmlDeviceGetUUID")
    report = doctor(node.root, "--timeout=3")
    assert (report["ok"], report["findings"][0]["code"]) == (False, "nvml-failed")
    node.clear_faults()
    assert node.clients() == []


@pytest.mark.parametrize(("gpu", "call"), [(None, "nvmlInitWithFlags"), (1, "nvmlDeviceGetUUID")])
async def test_a_driver_that_outlasts_doctors_patience_is_called_slow_or_hung(node, settings_of, gpu, call):
    node.hang(gpu, call)
    finding, *_ = (await diagnose(settings_of(node.root), seconds=6)).findings
    assert "slow or hung" in finding.message
    assert "--timeout=120" in finding.fix
    assert "does not work" not in told(finding)


async def test_a_longer_timeout_is_no_fix_once_doctor_has_waited_as_long_as_the_agent(node, look):
    node.hang(call="nvmlInitWithFlags")
    [finding] = (await look(node, "--set=driver.timeout=0.2")).findings
    assert "slow or hung" in finding.message
    assert ("driver.timeout" in finding.fix, "--timeout" in finding.fix) == (True, False)


async def test_a_stuck_worker_cannot_keep_the_commands_output_open(node, look):
    node.hang(call="nvmlDeviceGetUUID")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(look, node)
        worker, *_ = await eventually(node.clients)
        output, errors = (os.readlink(f"/proc/{worker}/fd/{number}") for number in (1, 2))
        tasks.cancel_scope.cancel()
    assert (output, errors[:5]) == ("/dev/null", "pipe:")
    assert errors not in {os.readlink(f"/proc/self/fd/{number}") for number in (1, 2)}


def test_bad_options_name_the_fix_and_overwrite_nothing(node, gpu_agent, tmp_path):
    assert "1 or more" in gpu_agent("doctor", "--timeout=nan").stderr
    (taken := tmp_path / "taken").write_text("mine")
    done = gpu_agent("doctor", "--no-nvml", "--bundle", taken, root=node.root)
    assert (done.returncode, "Name a new file" in done.stderr, taken.read_text()) == (2, True, "mine")


def test_the_bundle_has_the_evidence_and_no_secret(node, doctor, tmp_path):
    secret = "hunter2"
    apply(node, "leak", "k3s")
    node.log("NVRM: GPU 0000:1a:00.0: RmInitAdapter failed!")
    node.log(f"audit: password={secret}")
    pid = node.add_daemon(
        "nvidia-device-plugin", f"--token={secret}", env={"KEY": secret}, holds=["/dev/nvidia0"]
    )
    config = "/var/lib/rancher/k3s/agent/etc/containerd/config.toml"
    registry = f'[plugins."io.containerd.cri.v1.runtime".registry.configs."https://me:{secret}@example".auth]'
    edits = {"env": [f"A={secret}"], "hooks": [{"path": "/usr/bin/nvidia-smi", "args": [secret]}]}
    node.write(
        {
            config: node.path(config).read_text() + f'# {secret}\n{registry}\nunforeseen = "{secret}"\n',
            PACKAGED_TOOLKIT: f'debug = "{secret}"',
            "/etc/rancher/k3s/config.yaml": f"token: {secret}\n",
            "/etc/cdi/nvidia.json": json.dumps({"kind": "nvidia.com/gpu", "containerEdits": edits}),
            "/etc/cdi/nvidia-bad.yaml": f"a: [\nkey: !{secret} *{secret}",
            "/etc/cdi/nvidia-tag.yaml": f"a: !!int {secret}",
            "/etc/os-release": f"ID=ubuntu\nLICENSE_KEY={secret}\n",
            "/proc/cmdline": f"talos.config=https://{secret}@example iommu=pt\n",
            "/var/lib/gpu-node-agent/config.json": secret,
            f"/proc/{pid}/maps": secret,
        }
    )
    (kubeconfig := tmp_path / "kubeconfig").write_text(f"users: [{{token: {secret}")
    env = {
        "KUBECONFIG": str(kubeconfig),
        "NODE_NAME": "n",
        "GPU_AGENT_TOKEN": secret,
        "MIG_STRATEGY": "mixed",
    }

    def contents(archive):
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            return {each.name.partition("/")[2]: tar.extractfile(each).read().decode() for each in tar}

    report = doctor(node.root, "--bundle", file := tmp_path / "bundle.tar.gz", **env)
    files = contents(file.read_bytes())
    assert [name for name, text in files.items() if secret in text] == []
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert json.loads(files["doctor.json"]) == report
    assert json.loads(files["settings.json"])["migStrategy"] == {"value": "mixed", "source": "MIG_STRATEGY"}
    assert f'{config}: containerd.default_runtime_name = "nvidia"' in files["runtime.txt"]
    assert "RmInitAdapter" in files["kernel-log.txt"]
    assert "/proc/cmdline: iommu=pt" in files["kernel.txt"]
    assert "names /usr/bin/nvidia-smi" in files["cdi.txt"]
    assert parse(files["recording.json"].encode()).values("DeviceGetCount_v2") == {"value": len(node.gpus)}

    command = [sys.executable, "-m", "agent", "doctor", f"--host-root={node.root}", "--bundle", "-"]
    piped = subprocess.run(command, env=clean_environment(), capture_output=True, check=True)
    assert contents(piped.stdout)["runtime.txt"] == files["runtime.txt"]
