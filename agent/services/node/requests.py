"""What operators ask through annotations. It is remembered, so that it holds with the API server down."""

from agent.host.store import Store
from agent.host.tree import Host
from agent.model.coordination import REQUEST_ANNOTATIONS, Requests
from agent.model.node import NodeView
from agent.state.shared import State

_FILE = "requests.json"


def stored_requests(host: Host) -> Requests:
    """For commands that do not read the Node."""
    return Store(host, _FILE, Requests).load() or Requests()


async def follow_requests(state: State, host: Host) -> None:
    store = Store(host, _FILE, Requests, state.findings.report)
    state.requests.set(stored := store.load() or Requests())
    with state.bus.subscribe(NodeView) as changes:
        async for _ in changes:
            if node := state.node.current:
                asked = Requests(
                    {key: node.annotations[key] for key in REQUEST_ANNOTATIONS if key in node.annotations}
                )
                state.requests.set(asked)
                if asked != stored and store.save(asked):
                    stored = asked
