"""Whatever comes and goes, no index passes from one card to another."""

import random

import pytest

from agent.driver.known_gpus import dra_minors, numbered
from agent.model.devices import Gpu, PciCard

SLOTS = [f"0000:{bus:02x}:00.0" for bus in range(16, 24)]


def as_nvml_lists(slots, prefix="GPU"):
    return [Gpu(f"{prefix}-{slot}", n, n, "A100", slot, nvml_index=n) for n, slot in enumerate(slots)]


def scan(slots, known, cards=(), prefix="GPU"):
    return numbered(as_nvml_lists(slots, prefix), known, cards, len(slots))


@pytest.mark.parametrize("seed", range(20))
def test_an_index_is_given_once(seed):
    rng, known, given = random.Random(seed), [], {}
    for _ in range(30):
        present, absent = scan([slot for slot in SLOTS if slot == SLOTS[4] or rng.random() < 0.7], known)
        known = present + absent
        assert len({gpu.index for gpu in known}) == len(known)
        assert all(given.setdefault(gpu.uuid, gpu.index) == gpu.index for gpu in present)


@pytest.mark.parametrize("seed", range(20))
def test_a_dra_name_is_given_once(seed):
    rng, published = random.Random(seed), {}
    for _ in range(30):
        indices = rng.sample(range(8), rng.randint(1, 8))
        minors = dra_minors([Gpu(f"GPU-{i}", i, minor, "A100") for minor, i in enumerate(indices)], published)
        assert published.items() <= minors.items()
        assert set(indices) <= minors.keys()
        assert len(set(minors.values())) == len(minors)
        published = minors


def test_a_new_card_takes_the_index_of_its_slot():
    answering = [as_nvml_lists(SLOTS[1:3])[0], as_nvml_lists(SLOTS[1:3], "NEW")[1]]
    present, absent = numbered(answering, as_nvml_lists(SLOTS[:3]), (), 2)
    assert ([gpu.index for gpu in present], [gpu.index for gpu in absent]) == ([1, 2], [0])


def test_a_machine_whose_gpus_are_all_new_has_only_moved_and_misses_none():
    present, absent = scan(SLOTS[:2], as_nvml_lists(SLOTS[:4]), prefix="NEW")
    assert ([gpu.index for gpu in present], absent) == ([0, 1], [])


def test_another_machines_record_is_dropped():
    present, absent = scan(SLOTS[4:], as_nvml_lists(SLOTS[:4]))
    assert ([gpu.index for gpu in present], absent) == ([0, 1, 2, 3], [])


def test_a_card_that_another_driver_has_leaves_no_gap():
    cards = [PciCard(SLOTS[0], 0x0302, "vfio-pci"), PciCard(SLOTS[1], 0x0302, "nvidia")]
    assert [gpu.index for gpu in scan(SLOTS[1:2], [], cards)[0]] == [0]
