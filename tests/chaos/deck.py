"""The order of the faults. It depends on the seed alone, so a campaign can be replayed."""

from itertools import count
from random import Random

from tests.chaos import faults

# How often each comes in a round. The slow ones come less often.
SPARING = {
    faults.kill_worker: 9,
    faults.harmless_xid: 7,
    faults.fatal_xid: 9,
    faults.change_config: 11,
    faults.change_layout: 8,
    faults.bad_config: 4,
    faults.exclude_gpu: 4,
    faults.pause_plugin: 2,
    faults.delete_sockets: 2,
    faults.kill_sandbox: 2,
    faults.fill_state_directory: 4,
    faults.freeze_state_directory: 4,
    faults.fail_mig_step: 2,
    faults.stick_rollback: 2,
    faults.hang_gpu: 2,
    faults.crash_nvml: 2,
    faults.swap_driver: 2,
    faults.upgrade_driver: 2,
    faults.restart_kubelet: 3,
    faults.restart_apiserver: 2,
}
# A new agent has no leak, so these are all in the second half of a round.
ENDING_THE_AGENT = {
    faults.kill_agent: 5,
    faults.replace_agent: 2,
    faults.kill_in_mig_change: 2,
    faults.damage_state_files: 3,
    faults.lose_gpu: 2,
}
# Only a reboot brings a lost GPU back. One of these comes in between.
WHILE_A_GPU_IS_LOST = (faults.kill_agent, faults.kill_worker, faults.change_config, faults.change_layout)

BY_NAME = {fault.__name__.replace("_", "-"): fault for fault in (*SPARING, *ENDING_THE_AGENT, faults.reboot)}


def deal(seed, only=()):
    """Without end. `only` names the faults of a round, in place of the usual mix."""
    for number in count():
        random = Random(f"{seed}/round/{number}")
        for fault in _shuffled(random, [BY_NAME[name] for name in only]) if only else _round(random):
            yield fault
            if fault is faults.lose_gpu:
                yield random.choice(WHILE_A_GPU_IS_LOST)
                yield faults.reboot


def _round(random):
    sparing, ending = ([f for f, n in deck.items() for _ in range(n)] for deck in (SPARING, ENDING_THE_AGENT))
    sparing, half = _shuffled(random, sparing), len(sparing) // 2
    return sparing[:half] + _shuffled(random, sparing[half:] + ending)


def _shuffled(random, cards):
    return random.sample(cards, len(cards))
