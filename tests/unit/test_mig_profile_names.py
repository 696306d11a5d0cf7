import random

import pytest

from agent.model.devices import mig_profile_name


def name(gpu_mib, slices, mib, **options):
    options = {"compute_slices": slices, **options}
    return mig_profile_name(gpu_slices=slices, memory_mib=mib, gpu_memory_bytes=gpu_mib * 2**20, **options)


@pytest.mark.parametrize(
    ("gpu_mib", "slices", "mib", "expected"),
    [
        (40960, 1, 4864, "1g.5gb"),
        (40960, 3, 19968, "3g.20gb"),
        (40960, 7, 40192, "7g.40gb"),
        (81559, 1, 9984, "1g.10gb"),
        (81559, 7, 80896, "7g.80gb"),
        (24576, 1, 5952, "1g.6gb"),
        (143771, 1, 16384, "1g.18gb"),
        (143771, 3, 71168, "3g.71gb"),  # 70.5, which Python's `round` would make 70
    ],
)
def test_profiles_get_nvidias_names(gpu_mib, slices, mib, expected):
    assert name(gpu_mib, slices, mib) == expected


def test_a_part_of_an_instance_and_its_extras_show_in_the_name():
    assert name(40960, 3, 19968, compute_slices=1, suffix="+me") == "1c.3g.20gb+me"


@pytest.mark.parametrize("seed", range(3))
def test_memory_that_the_driver_reserves_never_changes_a_name(seed):
    rng = random.Random(seed)
    for _ in range(200):
        gigabytes, eighths = rng.choice([24, 40, 80, 96]), rng.choice([1, 2, 4, 8])
        mib = gigabytes * 128 * eighths - rng.randint(300, 1500)
        assert name(gigabytes * 1024 - rng.randint(0, 300), 1, mib) == f"1g.{gigabytes * eighths // 8}gb"
