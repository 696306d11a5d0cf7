"""The kubelet's DRA API. It has a module of its own, so that only a node with DRA loads it."""

from agent.kube.claims import ClaimReader, NoDraError, slice_name
from agent.kubelet.dra import ClaimError, Health, Prepared, dra_services
from agent.plugin.dra_endpoint import DraEndpoint, is_abandoned, require_ended, until_pods_have_ended
