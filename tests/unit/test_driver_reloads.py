"""What is seen while the driver is being reloaded belongs to the right load of its module."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from agent.gpus.journal import Journal, JournalEntry
from agent.gpus.mps import ExclusiveMode
from agent.host.boot import read_load_id
from agent.host.tree import Host
from agent.model.paths import BOOT_ID
from agent.plugins.health.faults import FaultTracker
from agent.plugins.health.poller import Poller
from agent.plugins.health.settings import HealthSettings
from agent.plugins.health.stored import StoredFaults
from tests.unit.gpus import make_gpu


class Kernel:
    def __init__(self, root):
        self.host = Host(root)
        self._version, boot_id = root / "sys/module/nvidia/version", root / BOOT_ID.lstrip("/")
        for path in (self._version, boot_id):
            path.parent.mkdir(parents=True)
        boot_id.write_text("boot")

    def load(self, version):
        self._version.write_text(version)

    def unload(self):
        self._version.unlink()


@pytest.mark.parametrize("reloads", [False, True])
async def test_a_reading_of_the_former_module_is_not_held_against_the_next(tmp_path, reloads):
    (kernel := Kernel(tmp_path)).load("570")
    answers = [{"client": "old", "recovery_action": 1}]

    async def ask(*_):
        if reloads:
            kernel.load("550")
        return answers.pop() if answers else {"client": "new"}  # driver 550 names no recovery action

    context = MagicMock(host=kernel.host, settings=HealthSettings(hold=0), nvml=SimpleNamespace(ask=ask))
    context.inventory.gpus, context.state.tuning.current = [make_gpu(0)], {}
    tracker = FaultTracker(StoredFaults(), context.settings.policy)
    poller = Poller(context, tracker, MagicMock(), StoredFaults())
    for _ in range(3):
        await poller.read_all(lambda: None)
    assert [signal for _, signal in tracker.faults] == ([] if reloads else ["needs-reset"])


async def test_a_change_that_is_recorded_between_two_modules_ends_with_the_second(tmp_path):
    kernel = Kernel(tmp_path)
    journal = Journal(kernel.host, [ExclusiveMode], MagicMock())
    journal.update([entry := JournalEntry("GPU-0", ExclusiveMode(0), load=read_load_id(kernel.host))])
    for step in (lambda: kernel.load("550"), kernel.unload):
        step()
        journal.drop_void_entries()
        assert await journal.is_on_disk([entry])
    kernel.load("570")
    journal.drop_void_entries()
    assert not journal.all()
