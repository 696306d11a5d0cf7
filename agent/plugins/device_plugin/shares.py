"""Choosing among parts of GPUs: replicas and MIG devices."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from agent.model.roles import Sharing
from agent.state.offers import Offer


def pick_shares(
    by_id: Mapping[str, Offer], available: Sequence[str], required: Sequence[str], size: int, *, packed: bool
) -> list[str]:
    """One at a time, from the least loaded device, or with `packed` from the most loaded.

    Ties go by the load of the whole GPU, so that MIG devices spread or pack too.
    """
    taken = set(required)
    free: dict[str, list[str]] = defaultdict(list)
    for id_ in available:
        if id_ in by_id and id_ not in taken:
            free[by_id[id_].uuid].append(id_)
    offers = {offer.uuid: offer for offer in by_id.values()}
    load = {uuid: offer.replicas - len(free.get(uuid, ())) for uuid, offer in offers.items()}
    gpu_load = Counter[str]()
    for uuid, offer in offers.items():
        gpu_load[offer.gpu_uuid] += load[uuid]

    direction = -1 if packed else 1
    picked, picks = list(required), Counter[str]()

    def rank(uuid: str) -> tuple[int, int, int]:
        return direction * load[uuid], picks[uuid], direction * gpu_load[offers[uuid].gpu_uuid]

    # An MPS client has one daemon, so all of its replicas must lie on one GPU.
    if size > 1 and any(offer.sharing is Sharing.MPS for offer in offers.values()):
        begun = {by_id[id_].uuid for id_ in required}
        roomy = [uuid for uuid, ids in free.items() if len(ids) >= size - len(picked) and begun <= {uuid}]
        if roomy:
            return picked + free[min(roomy, key=rank)][: size - len(picked)]
        free = {uuid: ids for uuid, ids in free.items() if offers[uuid].sharing is not Sharing.MPS}

    while len(picked) < size and free:
        uuid = min(free, key=rank)
        picked.append(free[uuid].pop())
        load[uuid] += 1
        picks[uuid] += 1
        gpu_load[offers[uuid].gpu_uuid] += 1
        if not free[uuid]:
            del free[uuid]
    return picked if len(picked) == size else []
