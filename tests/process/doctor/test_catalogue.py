"""Each way of breaking a simulated node gives its finding and no other, and a healthy node gives none."""

from itertools import cycle

import pytest

from agent.doctor.checks import check_node, watched_paths
from agent.host.tree import Host
from agent.sim.breakages import BREAKAGES, apply
from agent.sim.host.platforms import LINUX_PLATFORMS, PLATFORMS
from agent.sim.host.runtimes import RUNTIMES, RuntimeSetup
from tests.process.doctor.reading import codes, skipped, told

# The findings, and words that the first one must have.
EXPECTED = {
    "nouveau": ("other-driver-bound!", "1a:00.0/driver: nouveau", "blacklist nouveau"),
    "passthrough": ("other-driver-bound!", "driver_override: vfio-pci"),
    "vgpu-host": ("vgpu-host", "nvidia_vgpu_vfio exists"),
    "no-licence": ("vgpu-unlicensed", "ClientConfigToken: has 0 client", "restart nvidia-gridd"),
    "no-driver": ("driver-missing!", "/: holds no driver libraries"),
    "installing": ("driver-installing!", "driver container"),
    "not-loaded": ("module-not-loaded!", "/sys/module/nvidia: does not exist", "modprobe nvidia"),
    "blacklisted": ("module-blacklisted!", "/etc/modprobe.d/blacklist-nvidia.conf: blacklist nvidia\n"),
    "new-kernel": ("module-not-built!", "built for kernel 6.8.0-45-generic, but 6.11.0-9-generic"),
    "secure-boot": ("secure-boot!", "likely", "SecureBoot-8be4df61"),
    "version-mismatch": ("driver-version-mismatch!", "nvidia/version: 550.90.07", "ml.so.580.65.06"),
    "reboot-pending": ("reboot-pending", "libnvidia-ml.so.1: leads to", "580.65.06"),
    "no-libcuda": ("driver-incomplete!", "has no libcuda.so.550.90.07"),
    "two-drivers": ("two-drivers", "/run/nvidia/driver/usr/lib"),
    "gpu-not-taken": ("gpu-not-taken", "RmInitAdapter failed"),
    "no-firmware": ("firmware-missing!", "/lib/firmware/nvidia/570.133.20"),
    "off-the-bus": ("gpu-off-the-bus!", "config: every byte is 0xff", "): 79,"),
    "no-uvm": ("uvm-missing!", "nvidia-uvm is not loaded"),
    "no-device-node": ("device-node-missing!", "/dev/nvidia1 does not exist"),
    "node-mode": ("device-node-mode", "DeviceFileMode: 432, which is 0660"),
    "no-permission": ("device-access-denied!", "Insufficient Permissions"),
    "no-char-links": ("char-links-missing", "SystemdCgroup = true", "/dev/char/195:255"),
    "no-fabric-manager": ("fabric-manager-missing!", "nvidia-nvswitch/devices", "version 550.90.07"),
    "private-mount": ("host-mount-private!", "neither master: nor shared:", "HostToContainer"),
    "driver-in-use": (
        "driver-in-use!",
        "python (40001) in pod research/trainer-0",
        "systemctl stop nvidia-dcgm.service",
        "rmmod nvidia_drm nvidia_modeset nvidia_uvm nvidia",
    ),
    "jetson-no-lists": ("jetson-lists-incomplete!", "has none of devices.csv"),
    "jetson-node-unlisted": ("jetson-lists-incomplete!", "do not name /dev/nvmap"),
    "jetson-typo": ("jetson-list-invalid", "devices.csv: line 13, 'dev /dev/video0'"),
    "jetson-no-libcuda": ("driver-missing!", "libcuda.so.1.1 does not exist", "nvidia-l4t-cuda"),
    "jetson-new-kernel": ("jetson-gpu-down!", "libcuda.so.1.1", "CUDA_ERROR_NO_DEVICE"),
    "wsl-no-device": ("wsl-no-device!", "gpuSupport"),
    "wsl-not-mounted": ("wsl-driver-not-mounted!", "lacks /usr/lib/wsl/drivers", "extraMounts"),
    "wsl-old-store": ("wsl-driver-failed!", "is not what Windows uses", "wsl --shutdown"),
    "wsl-linux-driver": ("wsl-linux-driver", "libcuda.so.535.183.01"),
    "port-down": ("infiniband-port-down", "mlx5_1/ports/1/phys_state: 2: Polling", "cable"),
    "port-flapping": ("infiniband-port-flapping", "mlx5_1/ports/1/counters/link_downed: 10"),
    "no-subnet-manager": ("infiniband-port-down", "state: 2: INIT", "sminfo"),
    "no-gpudirect": ("gpudirect-unavailable", "proprietary module", "modprobe nvidia-peermem"),
    "toolkit-root": ("toolkit-root-wrong", 'cli.root = "/run/nvidia/driver"', 'Set `root = "/"`'),
    "not-the-default": (
        "strategy-not-honoured!",
        "`default-runtime: nvidia` in /etc/rancher/k3s/config.yaml",
    ),
    "volume-mounts-refused": (
        "strategy-not-honoured! gpus-leak",
        "as-volume-mounts = true` at the top of /etc",
    ),
    "envvar-refused": ("strategy-not-honoured!", "config.toml: accept", "unprivileged = false"),
    "leak": ("gpus-leak", 'default_runtime_name = "nvidia"', "unprivileged = false"),
    "no-runtime-binary": ("runtime-binary-missing!", "toolkit/nvidia-container-runtime does not exist"),
    "not-restarted": ("runtime-not-restarted", "config.toml: changed at", "systemctl restart containerd"),
    "not-imported": ("runtime-config-ignored!", "conf.d/99-nvidia.toml, since no `imports`"),
    "cdi-off": ("strategy-not-honoured!", "config.toml: enable_cdi = false", "`enable_cdi = true`"),
    "dra-without-cdi": ("dra-needs-cdi!", "config.toml: enable_cdi = false"),
    "stale-spec": ("cdi-spec-stale", "libcuda.so.535.183.01, but the driver is 550.90.07"),
    "conflicting-specs": ("cdi-spec-conflict", "/etc/cdi/nvidia.yaml: defines nvidia.com/gpu=all"),
    "malformed-config": ("host-file-unreadable", "/etc/containerd/config.toml is not valid TOML", "line 8"),
    "second-plugin": ("other-plugin-serves", "nvidia-gpu.sock"),
    "nvidia-plugin-ignored": ("nvidia-plugin-not-honoured", "not set, which means envvar", "k3s/config.yaml"),
}


@pytest.mark.parametrize("name", BREAKAGES)
async def test_a_broken_node_gives_the_root_cause_alone(make_node, look, name):
    platform = {"jetson": "jetson-orin", "wsl": "wsl2"}.get(BREAKAGES[name].family)
    node = make_node(platform=platform, gpus=1) if platform else make_node(gpus=2)
    diagnosis = await look(node, *apply(node, name).flags)
    expected, *words = EXPECTED[name]
    assert codes(diagnosis) == expected
    assert [word for word in words if word not in told(diagnosis.findings[0])] == []


@pytest.mark.parametrize(("platform", "runtime"), list(zip(LINUX_PLATFORMS, cycle(RUNTIMES))))
async def test_a_healthy_node_gives_nothing(make_node, look, platform, runtime):
    node = make_node(model="t4", gpus=1, platform=platform, driver="570.133.20")
    node.set_runtime(RuntimeSetup(runtime, "handler", operator=PLATFORMS[platform].containerised))
    node.add_process(0)
    diagnosis = await look(node)
    assert diagnosis.findings == []
    assert skipped(diagnosis) == {"kubelet", "running container runtime"}
    assert [(holder.name, holder.service) for holder in diagnosis.holders.processes] == [
        ("python", "job.service")
    ]


async def test_adapters_that_are_idle_by_design_give_nothing(make_node, look):
    node = make_node(model="t4", gpus=8)
    node.add_daemon("/usr/bin/nv-fabricmanager")
    node.add_adapters(4, "nvswitch-bridge", "no-subnet-manager")
    node.add_adapters(2, "virtual-function", "no-subnet-manager")
    node.add_adapters(2, "roce")
    node.flap_link("mlx5_6")
    node.set_link("mlx5_6", "down")
    node.add_adapters(1, "efa")
    node.add_adapters(1, link="down")
    node.add_adapters(1, link="disabled")
    assert codes(await look(node, nvml=False)) == ""
    node.write({"/dev/infiniband/uverbs0": "", "/dev/infiniband/rdma_cm": ""})
    assert codes(await look(node, "--set=injection.mofed=true", nvml=False)) == "gpudirect-unavailable"


async def test_severity_follows_what_the_agent_is_set_to_use(node, look):
    apply(node, "toolkit-root")
    assert codes(await look(node, "--device-list-strategy=envvar", nvml=False)) == "toolkit-root-wrong!"
    apply(node, "not-imported")
    assert codes(await look(node, nvml=False)) == "runtime-config-ignored"
    apply(node, "cdi-off")
    assert codes(await look(node, nvml=False)) == "roots-not-finished"
    apply(node, "no-char-links")
    assert codes(await look(node, "--set=driver.prepareNode=false", nvml=False)) == "char-links-missing!"


async def test_a_toolkit_with_no_root_misses_a_driver_container(make_node, look):
    node = make_node(model="t4", gpus=1, platform="openshift")
    node.set_runtime(RuntimeSetup("cri-o", "default", toolkit_root="/"))
    [finding] = (await look(node, nvml=False)).findings
    assert "root is not set, which means /" in told(finding)
    assert '`root = "/run/nvidia/driver"`' in finding.fix


async def test_a_lost_gpu_does_not_hide_the_failure_of_another(node, look):
    apply(node, "off-the-bus")
    assert codes(await look(node, nvml=False)) == "gpu-off-the-bus!"
    node.fail(None, "UNKNOWN", 1)
    assert codes(await look(node)) == "gpu-off-the-bus! gpu-unidentified! gpu-unidentified!"


async def test_only_a_real_blacklist_or_secure_boot_is_blamed(node, look):
    node.unload_module()
    node.write(
        {
            "/etc/modprobe.d/a.conf": "blacklist nvidiafb\n# blacklist nvidia\nblacklist nvidia-drm\n",
            "/usr/lib/modprobe.d/a.conf": "blacklist nvidia\n",  # which the one in /etc replaces
            "/proc/cmdline": "modprobe.blacklist=nouveau,nvidiafb\n",
            "/sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c": b"\6\0\0\0\0",
            "/sys/kernel/security/lockdown": "[none] integrity confidentiality\n",
        }
    )
    assert codes(await look(node, nvml=False)) == "module-not-loaded!"
    node.write({"/proc/cmdline": "ro module_blacklist=nouveau,nvidia quiet\n"})
    [finding] = (await look(node, nvml=False)).findings
    assert finding.evidence == ("/proc/cmdline: module_blacklist=nouveau,nvidia",)


async def test_fabric_manager_counts_by_its_process_where_processes_can_be_seen(node, look):
    node.write({"/sys/class/infiniband/mlx5_0/device/vpd": b"\x82\0SW_MNG\xff"})
    assert codes(await look(node, nvml=False)) == "fabric-manager-missing!"
    node.write({"/run/nvidia-fabricmanager/nv-fabricmanager.pid": "7"})
    assert codes(await look(node, nvml=False)) == ""
    node.write({"/proc/1/comm": "systemd\n"})
    assert codes(await look(node, nvml=False)) == "fabric-manager-missing!"
    node.add_daemon("/usr/bin/nv-fabricmanager")
    assert codes(await look(node, nvml=False)) == ""


async def test_holders_are_a_fault_only_when_the_driver_is_to_go(node, look, api):
    cluster = (f"--kubeconfig={api.env['KUBECONFIG']}", f"--node-name={api.name}")
    assert codes(await look(node, nvml=False, unload=True)) == ""
    pid = node.add_daemon("trainer")
    container = "ab" * 32
    node.write(
        {
            f"/proc/{pid}/maps": "7f00-7f10 rw-s 00000000 00:05 42    /dev/nvidia-uvm (deleted)\n",
            f"/proc/{pid}/cgroup": f"0::/k8s.io/{container}\n",
            f"/var/log/containers/job-1_team_main-{container}.log": "",
        }
    )
    assert codes(await look(node, *cluster, nvml=False)) == ""
    [asked] = (await look(node, nvml=False, unload=True)).findings
    assert "trainer of pod team/job-1 holds /dev/nvidia-uvm" in told(asked)

    api.set_labels({"nvidia.com/gpu.deploy.device-plugin": "paused-for-driver-upgrade"})
    [labelled] = (await look(node, *cluster, nvml=False)).findings
    assert (labelled.message, "paused-for-driver-upgrade" in labelled.evidence[0]) == (asked.message, True)

    node.add_process(0)
    apply(node, "version-mismatch")
    assert codes(await look(node, nvml=False)) == "driver-version-mismatch! driver-in-use!"


async def test_a_driver_container_that_has_loaded_its_module_is_not_in_its_own_way(node, look):
    apply(node, "installing")
    pid, container = node.add_daemon("nvidia-persistenced"), "ab" * 32
    node.write(
        {
            "/sys/module/nvidia/refcnt": "1\n",
            f"/proc/{pid}/maps": "7f00-7f10 rw-s 00000000 00:05 42    /dev/nvidiactl\n",
            f"/proc/{pid}/cgroup": (cgroup := f"0::/k8s.io/{container}\n"),
            f"/var/log/containers/driver-1_gpu_main-{container}.log": "",
            "/run/nvidia/nvidia-driver.pid": "77\n",
            "/proc/77/cgroup": "0::/k8s.io/another\n",
        }
    )
    assert codes(await look(node, nvml=False)) == "driver-in-use!"
    node.write({"/proc/77/cgroup": cgroup})
    assert codes(await look(node, nvml=False)) == "driver-installing!"


async def test_nobody_is_told_to_kill_init(node, look):
    node.write({"/proc/1/comm": "systemd\n", "/proc/1/maps": "7f00-7f10 rw-s 0 00:05 42 /dev/nvidia0\n"})
    [finding] = (await look(node, nvml=False, unload=True)).findings
    assert ("systemd (1)" in finding.message, "kill" in finding.fix) == (True, False)


async def test_the_running_agent_gets_only_what_its_core_does_not_report(node, look, settings_of):
    flags = apply(node, "volume-mounts-refused").flags
    seen, settings, host = (
        await look(node, *flags, nvml=False),
        settings_of(node.root, *flags),
        Host(node.root),
    )
    checked = await check_node(host, settings, seen.snapshot, seen.runtime)
    assert [(finding.code, finding.withholds) for finding in checked.findings] == [("gpus-leak", False)]
    watched = set(watched_paths(host, settings, seen.runtime))
    assert watched >= {"/etc/containerd/config.toml", "/etc/nvidia-container-runtime/config.toml", "/etc/cdi"}
