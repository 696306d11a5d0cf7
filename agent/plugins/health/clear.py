"""The annotation with which an operator clears faults."""

from agent.model.findings import Finding
from agent.model.node import PREFIX
from agent.model.selector import ALL
from agent.plugin import Context
from agent.plugins.health.book import Book
from agent.plugins.health.settings import HealthSettings
from agent.plugins.health.tell import Teller
from agent.state.offers import read_selector, selected

CLEAR = f"{PREFIX}clear-faults"


def obey_operator(
    context: Context[HealthSettings], book: Book, teller: Teller
) -> tuple[dict[str, str], list[Finding]]:
    """It is acted on once, and then removed, so that it cannot hide a later fault. A bad one stays."""
    node, gpus = context.state.node.current, context.inventory.gpus
    if node is None or not gpus:
        return {}, []
    asked = node.annotations.get(CLEAR)
    terms, complaints = read_selector(node.annotations, CLEAR, gpus)
    if asked != book.cleared_by:
        book.cleared_by = asked
        # The terms themselves may name a GPU that is no longer there.
        chosen = {device.uuid for _, device in selected(terms, gpus)} | set(terms)
        cleared = book.clear(lambda fault: bool({fault.device, fault.gpu, ALL} & chosen))
        teller.recovered(cleared, "an operator cleared its faults")
    return ({CLEAR: asked} if asked is not None and not complaints else {}), complaints
