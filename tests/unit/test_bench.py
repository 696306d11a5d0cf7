"""The benchmark's own arithmetic. Its measures are not tests."""

import mmap
import subprocess
import sys

import pytest

from tests.bench.processes import pss_mib
from tests.bench.result import Result, tables


def test_a_target_beside_theirs_is_for_the_ratio():
    results = [
        Result("Alone", [1, 3, 2000], "ms", 2),
        Result("Won", [1, 2, 3], "ms", 0.5, theirs=[8]),
        Result("Lost", [0.25], "s", 0.5, theirs=[0.05]),
        Result("Writes", [0], "", theirs=[0]),
    ]
    assert [line for line in tables(results).splitlines() if "--" not in line] == [
        "| Measure | Ours | NVIDIA's | Ratio | Target | Met |",
        "| Won | 2 ms | 8 ms | 0.25x | 0.5x | yes |",
        "| Lost | 0.25 s | 0.05 s | 5x | 0.5x | **no** |",
        "| Writes | 0 | 0 | | | |",
        "",
        "| Measure | Median | 95th percentile | Target | Met |",
        "| Alone | 3 ms | 2,000 ms | 2 ms | **no** |",
    ]


def test_memory_counts_a_shared_page_once_and_whole(tmp_path):
    (file := tmp_path / "shared").write_bytes(b"x" * 2**25)
    script = f"""
import mmap
print(flush=True), input()
with open({str(file)!r}, "rb") as file:
    shared, own = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), b"y" * 2**24
print(shared.find(b"y"), flush=True), input()
"""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with (
        file.open("rb") as ours,
        mmap.mmap(ours.fileno(), 0, prot=mmap.PROT_READ) as bystander,
        subprocess.Popen([sys.executable, "-c", script], **options) as one,
        subprocess.Popen([sys.executable, "-c", script], **options) as two,
    ):
        bystander.find(b"y")
        sizes = []
        for _ in range(2):
            one.stdout.readline(), two.stdout.readline()
            sizes.append(pss_mib([one.pid, two.pid]))
            one.stdin.write(b"\n"), two.stdin.write(b"\n")
    assert sizes[1] - sizes[0] == pytest.approx(32 + 2 * 16, abs=5)
