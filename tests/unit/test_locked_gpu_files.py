import threading

from agent.host import kernel
from agent.host.tree import Host


def test_a_gpu_whose_file_hangs_hides_no_other_and_costs_one_thread(tmp_path, monkeypatch):
    for minor, address in enumerate(("0000:07:00.0", "0000:08:00.0")):
        directory = tmp_path / "proc/driver/nvidia/gpus" / address
        directory.mkdir(parents=True)
        (directory / "information").write_text(f"Device Minor: {minor}\n")
    unlocked, stuck_reads = threading.Event(), []

    class Wedged(Host):
        def text(self, path, *top):
            if "0000:07" in path:
                stuck_reads.append(path)
                unlocked.wait()
            return super().text(path, *top)

    monkeypatch.setattr(kernel, "LOCKED_SECONDS", 1)
    try:
        assert [kernel.read_kernel(Wedged(tmp_path)).gpu_minors for _ in range(3)] == [(1,)] * 3
        assert len(stuck_reads) == 1
    finally:
        unlocked.set()
