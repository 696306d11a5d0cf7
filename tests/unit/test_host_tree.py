import os
import random

import pytest

from agent.host.tree import Host


def grow_tree(rng, root):
    """Directories, files and links of every kind. Returns each link's absolute target, if it has one."""
    directories, absolute = [root], {}
    for _ in range(40):
        path = rng.choice(directories) / rng.choice("abcd")
        if os.path.lexists(path) or path in absolute:
            continue
        match rng.choice(["directory", "directory", "file", "relative", "absolute"]):
            case "directory":
                path.mkdir()
                directories.append(path)
            case "file":
                path.touch()
            case "relative":
                path.symlink_to(random_path(rng, "abcd."))
            case "absolute":
                absolute[path] = "/" + random_path(rng, "abcd")
    return absolute


def random_path(rng, names):
    return "/".join(rng.choices(names, k=rng.randint(1, 4)))


def kernel_resolves(path):
    try:
        descriptor = os.open(path, os.O_PATH)
    except OSError:
        return None
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


@pytest.mark.parametrize("seed", range(20))
def test_paths_resolve_as_the_kernel_resolves_them(tmp_path, seed):
    """Two copies of a tree: one as a host sees it, and one whose absolute links work from here."""
    mounted, native = tmp_path / "mounted", tmp_path / "native"
    for root, prefix in ((mounted, ""), (native, native)):
        (root / "up/up/up").mkdir(parents=True)
        for link, target in grow_tree(random.Random(seed), root / "up/up/up").items():
            link.symlink_to(f"{prefix}/up/up/up{target}")
    rng = random.Random(seed)
    for _ in range(300):
        path = "/up/up/up/" + random_path(rng, [*"aabbccdd.", "..", ""])
        expected = kernel_resolves(f"{native}{path}")
        if expected is None or expected.startswith(f"{native}/"):
            assert Host(mounted).resolve(path) == (expected and expected.removeprefix(str(native))), path


@pytest.mark.parametrize(("links", "resolved"), [(40, "/0"), (41, None)])
def test_a_chain_of_links_may_be_as_long_as_the_kernel_allows(tmp_path, links, resolved):
    (tmp_path / "0").touch()
    for number in range(links):
        (tmp_path / str(number + 1)).symlink_to(str(number))
    assert Host(tmp_path).resolve(f"/{links}") == resolved


@pytest.mark.parametrize("target", ["/file", "../../../file"])
def test_a_link_never_leaves_its_tree(tmp_path, target):
    (tmp_path / "host/inner").mkdir(parents=True)
    for directory in ("", "host", "host/inner"):
        (tmp_path / directory / "file").write_text(directory)
    (tmp_path / "host/inner/link").symlink_to(target)
    host = Host(tmp_path / "host")
    assert host.text("/inner/link") == "host"
    assert host.text("/inner/link", "/inner") == "host/inner"


def test_a_fifo_reads_as_nothing(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    assert Host(tmp_path).read("/fifo") is None


@pytest.mark.parametrize(
    "change",
    [
        lambda root: (root / "lib/new").touch(),
        lambda root: (root / "lib/file").write_text("longer"),
        lambda root: (root / "lib/file").unlink(),
        lambda root: (root / "absent").mkdir(),
    ],
    ids=["added", "rewritten", "deleted", "appeared"],
)
def test_a_trace_notices_a_change_to_what_it_read(tmp_path, change):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/file").touch()
    os.utime(tmp_path / "lib", (0, 0))
    host = Host(tmp_path).traced()
    host.names("/lib"), host.read("/lib/file"), host.resolve("/absent/file")
    (tmp_path / "unrelated").touch()
    assert not host.changed()
    change(tmp_path)
    assert host.changed()


def test_a_trace_notices_a_file_added_within_one_tick_of_the_clock(tmp_path, monkeypatch):
    tick = tmp_path.stat().st_mtime_ns
    monkeypatch.setattr("time.time_ns", lambda: tick)
    host = Host(tmp_path).traced()
    assert host.names("/") == []
    (tmp_path / "last-library").touch()
    os.utime(tmp_path, ns=(tick, tick))
    assert host.changed()
