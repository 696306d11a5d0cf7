"""Requests and watches on the API server, evictions and slots."""

from agent.kube.api import GROUP, MERGE, TABLE, Api, Json, Target, served_version
from agent.kube.errors import ApiError
from agent.kube.eviction import STUCK_SECONDS, Evictions, list_node_pods
from agent.kube.slots import Pool, Slot
from agent.kube.watch import Watch
