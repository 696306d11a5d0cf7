"""The two sockets through which the kubelet finds and calls a DRA driver."""

import posixpath
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import anyio

from agent.core.reconcile import Backoff, Cell, until
from agent.kube.api import Json
from agent.kubelet.dra import ClaimError, Registration
from agent.kubelet.sockets import serve
from agent.model import problems
from agent.model.claims import Claim
from agent.model.node import Subject
from agent.model.paths import HostPath, under
from agent.plugin.context import Context

_UNHEARD_SECONDS = 10
# A kubelet that has missed an answer asks again within 90 s.
_LINGER_SECONDS, _POLL_SECONDS = 120, 10
# The kubelet deletes the ResourceSlices of a driver that has been away for 30 s.
_AWAY_SECONDS = 35
# The kubelet gives a pod that was deleted by force 2 s to end.
_ENDING_SECONDS, _ENDING_POLL_SECONDS = 5, 0.2


class DraEndpoint:
    """Keeps a DRA driver's sockets served, and registered with the kubelet."""

    def __init__(self, context: Context[Any], driver: str, socket: str, services: Sequence[Any]) -> None:
        self.registered = Cell(False)
        self._context = context
        self._driver, self._socket = driver, socket
        self._services = services
        self._refused = Cell(False)

    async def run(self) -> None:
        retry, kubelet = Backoff(0.2, 30), self._context.kubelet
        try:
            while True:
                if not self._context.host.resolve(kubelet.registry):  # it is the kubelet's to make
                    self._report(f"{kubelet.registry} does not exist.")
                    await until(
                        lambda: self._context.host.resolve(kubelet.registry),
                        wake_on=[kubelet.registry_changed],
                    )
                try:
                    await self._serve(kubelet.registry)
                    if not self._refused.current:
                        retry.reset()
                except OSError as error:
                    self._report(f"Cannot make a socket in {kubelet.registry}: {error.strerror or error}.")
                await anyio.sleep(retry.next())
        finally:
            self._report(None)

    async def run_without_slices(self) -> None:
        """Stay away until the kubelet has deleted the driver's slices, which the agent may no longer do."""
        await anyio.sleep(_AWAY_SECONDS)
        await self.run()

    async def _serve(self, registry: HostPath) -> None:
        """Serve both sockets, and return when they have to be made anew."""
        files, changed = self._context.files, [self._context.kubelet.registry_changed]
        service = under(posixpath.dirname(registry), "plugins", self._driver, self._socket)
        self._refused.set(False)
        self.registered.set(False)
        async with (
            serve(files.place(service), *self._services) as claims,
            serve(
                files.place(under(registry, self._socket)),
                Registration(self._driver, service, self._on_status),
            ) as registration,
        ):

            def is_over() -> bool:
                return self._refused.current or not (claims.reachable and registration.reachable)

            if not await until(
                lambda: is_over() or self.registered.current, _UNHEARD_SECONDS, wake_on=changed
            ):
                self._report(f"The kubelet has not taken up the DRA plugin's socket in {registry}.")
            await until(is_over, wake_on=changed)

    def _on_status(self, refusal: str | None) -> None:
        self._report(refusal and f"The kubelet refuses the DRA plugin: {refusal}.")
        self._refused.set(refusal is not None)
        self.registered.set(refusal is None)
        if refusal is None:
            self._context.log.info("Registered with the kubelet", driver=self._driver)

    def _report(self, message: str | None) -> None:
        findings = [problems.KUBELET_UNREACHABLE.found(message)] if message else []
        self._context.report(findings, topic="kubelet")


async def until_pods_have_ended(context: Context[Any], claims: Callable[[], Iterable[Claim]]) -> None:
    """Return once no pod has used one of these claims for so long that the kubelet will not ask again."""
    last_used = anyio.current_time()
    while anyio.current_time() - last_used < _LINGER_SECONDS:
        await anyio.sleep(_POLL_SECONDS)
        for claim in list(claims()):
            if await context.ledger.is_running(claim):
                last_used = anyio.current_time()


async def is_abandoned(context: Context[Any], claim: Claim, document: Json | None) -> bool:
    """Say whether no pod has the claim, by its `document` from the API server and by the node itself."""
    is_reserved = ((document or {}).get("status") or {}).get("reservedFor")
    return not (is_reserved or await context.ledger.is_running(claim))


async def require_ended(context: Context[Any], subject: Subject, claims: Iterable[Claim]) -> None:
    """Wait for the claim's pods to end, or raise ClaimError, after which the kubelet asks again.

    Once a minute, the kubelet unprepares the claims of deleted pods, also of one that it has yet to stop.
    """
    deadline = anyio.current_time() + _ENDING_SECONDS
    for claim in [claim for claim in claims if claim.uid == subject.uid]:
        while pods := await context.ledger.running_pods(claim):
            if anyio.current_time() > deadline:
                raise ClaimError(f"pod {pods[0].namespace}/{pods[0].name} still runs with it")
            await anyio.sleep(_ENDING_POLL_SECONDS)
