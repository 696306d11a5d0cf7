import subprocess

from pynvml import NVML_ERROR_IN_USE


def systemctl(node, *arguments):
    result = subprocess.run([node.path("/usr/bin/systemctl"), *arguments], capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


def test_units_stop_and_start_and_every_command_is_kept(make_node):
    node = make_node(gpus=0)
    node.add_unit("nvsm")
    node.add_unit("dcgm.service", active=False)
    assert systemctl(node, "is-active", "nvsm.service", "dcgm", "absent") == (
        0,
        "active\ninactive\ninactive\n",
    )
    assert systemctl(node, "stop", "nvsm") == systemctl(node, "start", "dcgm") == (0, "")
    assert systemctl(node, "-q", "is-active", "nvsm") == (3, "")
    assert node.active_units() == ["dcgm.service"]
    assert systemctl(node, "stop", "absent")[0] == 5
    assert systemctl(node, "poweroff")[0] == systemctl(node)[0] == 1
    assert node.systemctl_commands()[1:3] == [["stop", "nvsm"], ["start", "dcgm"]]
    node.reboot()
    assert node.active_units() == ["nvsm.service"]


def test_it_runs_in_a_chroot_and_a_reboot_is_only_recorded(make_node):
    node = make_node(gpus=0)
    boot_id = node.path("/proc/sys/kernel/random/boot_id")
    before = boot_id.read_text()
    chroot = ["unshare", "--map-root-user", f"--root={node.root}"]
    subprocess.run([*chroot, "systemctl", "reboot"], check=True)
    assert (node.systemctl_commands(), boot_id.read_text()) == ([["reboot"]], before)


def test_a_service_can_keep_a_mode_pending(make_node, connect):
    node = make_node(gpus=1)
    node.add_unit("nvidia-dcgm", holds_gpus=True)
    nvml = connect(node)
    assert nvml("nvmlDeviceSetMigMode(gpu(0), 1)") == NVML_ERROR_IN_USE
    systemctl(node, "stop", "nvidia-dcgm")
    assert nvml("nvmlDeviceSetMigMode(gpu(0), 1)") == 0
