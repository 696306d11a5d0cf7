"""The one way to name GPUs."""

import random
import re

import pytest

from agent.model.selector import matches, parse_term, parse_terms, selects
from tests.unit.gpus import make_gpu

GPU = make_gpu(2, "NVIDIA A100-SXM4-40GB", mig=["1g.5gb", "3g.20gb"])


@pytest.mark.parametrize(
    "text",
    ["2", " 02 ", "ALL", GPU.uuid.upper(), "00000000:3C:00.0", "3c:00", "*a100*", "NVIDIA-A100-SXM4-40GB"],
)
def test_each_spelling_selects_the_gpu_with_its_mig_devices(text):
    assert all(selects([parse_term(text)], GPU, device) for device in (GPU, *GPU.mig_devices))


@pytest.mark.parametrize("text", ["2:1", GPU.mig_devices[1].uuid, f"MIG-{GPU.uuid}/1/0"])
def test_a_mig_term_selects_only_that_device(text):
    assert [selects([parse_term(text)], GPU, d) for d in (GPU, *GPU.mig_devices)] == [False, False, True]


@pytest.mark.parametrize("text", ["1", "20", "A100", "3c:00.1", "0001:3c:00.0", make_gpu(1).uuid])
def test_a_near_miss_selects_nothing(text):
    assert not selects([parse_term(text)], GPU, GPU)


def test_a_typo_does_not_pass_for_a_product():
    bad = ["0-3", "-1", "1.5", "GPU-943e", "3c:0", "0 1", "mig-1"]
    assert parse_terms(",".join(["0", *bad, "", "*T4"])) == (["0", "*T4"], bad)


@pytest.mark.parametrize("seed", range(5))
def test_patterns_match_as_a_regex_would_and_a_parsed_term_parses_to_itself(seed):
    rng = random.Random(seed)

    def word(letters, most):
        return "".join(rng.choices(letters, k=rng.randint(0, most)))

    for _ in range(500):
        pattern, text = word("ab.**", 5), word("aAb.", 6)
        regex = ".*".join(map(re.escape, pattern.split("*")))
        assert matches(pattern, text) == bool(re.fullmatch(regex, text, re.IGNORECASE))
        good, _ = parse_terms(word("0013aF:::.,* -", 14))
        assert parse_terms(",".join(good)) == (good, [])
