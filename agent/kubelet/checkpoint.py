"""The device manager's checkpoint. It has init containers too, but keeps pods that have ended for a while."""

from base64 import b64decode

import orjson

from agent.model.holders import Hold
from agent.model.mps import PIPE_VARIABLE
from agent.model.node import Subject

FILE_NAME = "kubelet_internal_checkpoint"


def parse_checkpoint(content: bytes) -> list[Hold]:
    """Its pods have a UID and no name. Raises ValueError."""
    holds = []
    try:
        for entry in orjson.loads(content)["Data"]["PodDeviceEntries"] or ():
            by_numa_node = entry["DeviceIDs"] or {}
            groups = by_numa_node.values() if isinstance(by_numa_node, dict) else [by_numa_node]
            ids = frozenset(str(id_) for group in groups for id_ in group or ())
            pod = Subject("", "", str(entry["PodUID"]))
            mps = PIPE_VARIABLE.encode() in b64decode(entry.get("AllocResp") or "")
            holds.append(Hold(str(entry["ResourceName"]), ids, pod, str(entry["ContainerName"]), mps))
    except (LookupError, TypeError) as error:
        raise ValueError(f"unexpected content: {error!r}") from None
    return holds
