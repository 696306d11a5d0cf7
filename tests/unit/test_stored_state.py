"""The agent's own files. Those of version 1 lie on nodes, so they must load for ever."""

import asyncio
import json
import os
import threading

import pytest

from agent.app.config import StoredConfig, StoredText
from agent.daemons.mps.stored import StoredDaemons, StoredLimits
from agent.gpus.stored import StoredAllocation, StoredAssignment, StoredPod
from agent.host.store import FileFormat, Store, flush_stores
from agent.host.tree import Host
from agent.node.follow import StoredRequests
from tests.process.sharing.support import eventually

LIMITS = {"thread_percent": 25, "memory_mib": 100}
POD = {"namespace": "", "name": "", "uid": "u"}
VERSION_1 = {
    "roles": (
        dict[str, StoredAssignment],
        {"GPU-a": {"resource": "r", "sharing": "mps", "replicas": 4, "one_each": True, "renamed": True}},
        {"GPU-a": StoredAssignment("r", "mps", 4, one_each=True, renamed=True)},
    ),
    "holds": (
        frozenset[StoredAllocation],
        [{"resource": "r", "ids": ["a"], "pod": POD, "container": "c", "mps": False}],
        {StoredAllocation("r", frozenset("a"), StoredPod("", "", "u"), "c", mps=False)},
    ),
    "config": (
        StoredConfig,
        {"source": "/configs", "label": "a", "config": {"name": "/configs/a", "text": "version: v1"}},
        StoredConfig("/configs", "a", StoredText("/configs/a", "version: v1")),
    ),
    "requests": (StoredRequests, {"annotations": {"k": "0"}}, StoredRequests({"k": "0"})),
    "orders": (
        StoredDaemons,
        {"daemons": {"GPU-a": LIMITS}, "files": {"f": "/f"}, "nodes": {"/dev/nvidia0": [195, 0]}},
        StoredDaemons({"GPU-a": StoredLimits(25, 100)}),
    ),
}


@pytest.fixture
def directory(tmp_path):
    (path := tmp_path / "var/lib/gpu-node-agent").mkdir(parents=True)
    return path


@pytest.mark.parametrize(("kind", "data", "value"), VERSION_1.values(), ids=VERSION_1)
def test_version_1_of_each_file_loads(tmp_path, directory, kind, data, value):
    (directory / "f.json").write_text(json.dumps({"version": 1, "data": data}))
    assert Store(Host(tmp_path), FileFormat("f.json", kind)).load() == value


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\0\xff",
        b"[]",
        b"[" * 100_000,
        b'{"version": "2", "data": {}}',
        b'{"version": 1, "data": {"a": "b"}}',
    ],
    ids=["empty", "binary", "list", "deep", "no-version", "wrong-type"],
)
async def test_a_damaged_file_is_set_aside_and_reported(tmp_path, directory, content):
    (directory / "f.json").write_bytes(content)
    findings = []
    store = Store(
        Host(tmp_path), FileFormat("f.json", dict[str, int]), lambda _, found: findings.extend(found)
    )
    assert store.load() is None
    assert [finding.code for finding in findings] == ["state-damaged"]
    assert [path.read_bytes() for path in directory.glob("f.json.damaged-*")] == [content]
    assert await store.commit({"a": 1})
    assert store.load() == {"a": 1}


async def test_a_failed_write_is_reported_until_one_succeeds(tmp_path):
    (tmp_path / "var").touch()
    findings = {}
    store = Store(Host(tmp_path), FileFormat("f.json", dict[str, int]), findings.__setitem__)
    assert not await store.commit({"a": 1})
    assert [finding.code for found in findings.values() for finding in found] == ["state-not-saved"]
    (tmp_path / "var").unlink()
    assert await store.commit({"a": 1})
    assert not any(findings.values())


async def test_a_failed_write_is_no_longer_reported_once_the_file_is_right_again(tmp_path, directory):
    findings = {}
    store = Store(Host(tmp_path), FileFormat("f.json", dict[str, int]), findings.__setitem__)
    assert await store.commit({"a": 1})
    (directory / ".f.json.tmp").mkdir()
    assert not await store.commit({"a": 2})
    assert await store.commit({"a": 1})
    assert not any(findings.values())


@pytest.mark.parametrize(("write_ahead", "after_a_restart"), [(False, 2), (True, 1)])
async def test_what_the_disk_refuses_outlasts_a_restart_but_never_counts_as_on_disk(
    tmp_path, directory, write_ahead, after_a_restart
):
    def restarted():
        return Store(Host(tmp_path), FileFormat("f.json", int, write_ahead=write_ahead), lambda *_: None)

    assert await restarted().commit(1)
    os.utime(directory / "f.json", (0, 0))
    (obstacle := directory / ".f.json.tmp").mkdir()
    assert not await restarted().commit(2)
    assert (store := restarted()).load() == after_a_restart
    assert not await store.commit(2)
    assert await store.commit(1)
    assert restarted().load() == 1

    assert not await store.commit(3)
    obstacle.rmdir()
    assert await store.commit(3)
    assert not list((tmp_path / "run").rglob("f.json*"))


@pytest.mark.parametrize(
    ("meanwhile", "counts"),
    [("the clock went back", 2), ("an earlier release wrote", 3), ("the file was deleted", None)],
)
async def test_what_the_disk_refused_counts_until_its_file_changes(tmp_path, directory, meanwhile, counts):
    file, kind = directory / "f.json", FileFormat("f.json", int)
    store = Store(Host(tmp_path), kind, lambda *_: None)
    assert await store.commit(1)
    if meanwhile == "the clock went back":
        os.utime(file, (2**32, 2**32))
    (directory / ".f.json.tmp").mkdir()
    assert not await store.commit(2)
    if meanwhile == "an earlier release wrote":
        file.write_text('{"version": 1, "data": 3}')
        os.utime(file, (1, 1))
    elif meanwhile == "the file was deleted":
        file.unlink()
    assert Store(Host(tmp_path), kind).load() == counts


async def test_a_restart_saves_what_the_disk_refused_or_says_that_it_cannot(tmp_path, directory):
    findings = {}

    async def restart():
        findings.clear()
        store = Store(Host(tmp_path), FileFormat("f.json", int), findings.__setitem__)
        assert store.load() == 2
        await store.written()
        return [finding.code for found in findings.values() for finding in found]

    (obstacle := directory / ".f.json.tmp").mkdir()
    assert not await Store(Host(tmp_path), FileFormat("f.json", int), lambda *_: None).commit(2)
    assert await restart() == ["state-not-saved"]
    obstacle.rmdir()
    assert await restart() == []
    assert json.loads((directory / "f.json").read_text()) == {"version": 1, "data": 2}


async def test_what_the_disk_refused_is_saved_once_it_has_room_unless_a_later_value_was(tmp_path, directory):
    def store(name):
        return Store(Host(tmp_path), FileFormat(name, int), lambda *_: None)

    for name in ("superseded.json", "f.json"):
        (obstacle := directory / f".{name}.tmp").mkdir()
        assert not await store(name).commit(2)
        obstacle.rmdir()
    assert await store("superseded.json").commit(3)
    await eventually((directory / "f.json").exists)
    await flush_stores(60)
    assert [json.loads(path.read_text())["data"] for path in sorted(directory.iterdir())] == [2, 3]


def test_each_earlier_version_is_migrated_in_turn(tmp_path, directory):
    (directory / "f.json").write_text('{"version": 1, "data": 5}')
    migrations = {1: lambda number: [number], 2: lambda numbers: {"a": numbers[0]}}
    assert Store(Host(tmp_path), FileFormat("f.json", dict[str, int], 3, migrations)).load() == {"a": 5}


async def test_what_is_stored_after_a_rollback_outlasts_the_next_upgrade(tmp_path, directory):
    def release(version):
        return Store(Host(tmp_path), FileFormat("f.json", int, version, {1: int}), lambda *_: None)

    assert await release(2).commit(1)
    os.utime(directory / "f.json", (0, 0))
    assert (older := release(1)).load() == 1
    assert await older.commit(2)
    assert json.loads((directory / "f.json").read_text()) == {"version": 2, "data": 1}
    assert release(2).load() == 2


async def test_a_stalled_disk_holds_up_no_caller_and_the_last_value_wins(tmp_path, directory, monkeypatch):
    disk = threading.Event()
    monkeypatch.setattr(os, "fsync", lambda _: disk.wait(60))
    store = Store(Host(tmp_path), FileFormat("f.json", int), lambda *_: None)
    for value in range(5):
        store.save(value)
        await asyncio.sleep(0)
    assert Store(Host(tmp_path), FileFormat("f.json", int)).load() == 4
    assert not (directory / "f.json").exists()
    disk.set()
    await flush_stores(60)
    assert json.loads((directory / "f.json").read_text())["data"] == 4


async def test_a_value_that_json_cannot_hold_is_reported_and_blocks_no_later_write(tmp_path, directory):
    findings = {}
    store = Store(Host(tmp_path), FileFormat("f.json", str), findings.__setitem__)
    assert not await store.commit("/not/utf-8/\udcff")
    assert [finding.code for found in findings.values() for finding in found] == ["state-not-saved"]
    assert await store.commit("fine")
