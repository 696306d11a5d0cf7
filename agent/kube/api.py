"""Sends requests to the API server as plain JSON, each with a deadline."""

import os
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib import import_module
from typing import Any, Literal, NamedTuple

import anyio
import orjson

from agent import __version__
from agent.core.metrics import Registry
from agent.kube.clock import ServerClock
from agent.kube.errors import ApiError

Json = dict[str, Any]
Verb = Literal["get", "list", "watch", "create", "update", "patch", "delete"]

MERGE, STRATEGIC, JSON_PATCH = "merge-patch+json", "strategic-merge-patch+json", "json-patch+json"
TABLE = "json;as=Table;v=v1;g=meta.k8s.io"
_METHODS = {"create": "POST", "update": "PUT", "patch": "PATCH", "delete": "DELETE"}
_SECONDS = 15
# aiohttp uses its idle connections in turn, so steady requests would keep open all that a burst has made.
_KEPT_CONNECTIONS = 2
GROUP = "resource.k8s.io"
VERSIONS = ("v1", "v1beta2", "v1beta1")


class Target(NamedTuple):
    """The object, or the collection, that a request is about."""

    resource: str
    """The resource as RBAC names it, such as `nodes/status`."""
    name: str = ""
    namespace: str = ""
    group_version: str = "v1"

    @property
    def path(self) -> str:
        plural, _, subresource = self.resource.partition("/")
        root = "apis" if "/" in self.group_version else "api"
        namespace = f"namespaces/{self.namespace}" if self.namespace else ""
        parts = (root, self.group_version, namespace, plural, self.name, subresource)
        return "/" + "/".join(filter(None, parts))


class Api:
    """A client of the API server. It connects on first use, and every failure is an ApiError."""

    def __init__(self, kubeconfig: str | None, metrics: Registry) -> None:
        self._requests = metrics.counter("gpu_agent_api_requests_total", "Requests to the API server.")
        self.configured = bool(kubeconfig or os.environ.get("KUBERNETES_SERVICE_HOST"))
        self.clock = ServerClock()
        self._kubeconfig = kubeconfig
        self._transport: Any = None
        self._opening = anyio.Lock()
        self._calls = 0

    async def call(
        self,
        verb: Verb,
        target: Target,
        body: object = None,
        *,
        content: str = "json",
        accept: str = "json",
        **query: str,
    ) -> Json:
        headers = _headers(content, accept)
        if self._calls >= _KEPT_CONNECTIONS:
            headers["Connection"] = "close"
        self._calls += 1
        try:
            async with self._response(verb, target, body, headers, query, _SECONDS) as response:
                answer: Json = orjson.loads(await response.read())
                return answer
        finally:
            self._calls -= 1

    @asynccontextmanager
    async def watch(self, target: Target, seconds: int, **query: str) -> AsyncIterator[AsyncIterator[Json]]:
        """Yield a stream of events. If the server does not end it after `seconds`, the connection is dead."""
        query |= {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(seconds)}
        async with self._response("watch", target, None, _headers(), query, seconds + _SECONDS) as response:
            yield _events(response)

    async def close(self) -> None:
        transport, self._transport = self._transport, None
        if transport:
            with anyio.move_on_after(1, shield=True):
                await transport.close()

    @asynccontextmanager
    async def _response(
        self,
        verb: Verb,
        target: Target,
        body: object,
        headers: dict[str, str],
        query: dict[str, str],
        seconds: float,
    ) -> AsyncIterator[Any]:
        transport = await self._opened(verb, target)
        method, status = _METHODS.get(verb, "GET"), "none"
        try:
            try:
                with anyio.fail_after(_SECONDS):
                    response = await transport.send(method, target.path, query, headers, body)
                status = response.status
            finally:
                self._requests.add(verb=verb, resource=target.resource, code=status)
            async with response:
                with anyio.fail_after(seconds):
                    if not response.ok:
                        raise await _refusal(verb, target, response)
                    with suppress(ValueError):  # only now, since a refusal may come from a proxy
                        self.clock.set(transport.time_of(response))
                    yield response
        except TimeoutError:
            raise ApiError(verb, target.resource, "no answer in time") from None
        except ApiError as error:
            if error.status == 401:  # the token on disk may be newer than ours
                await self.close()
            raise
        except (OSError, ValueError, import_module("aiohttp").ClientError) as error:
            if _is_tls_failure(error):  # the CA, or a client certificate, may have been renewed
                await self.close()
            raise ApiError(verb, target.resource, str(error) or type(error).__name__) from error

    async def _opened(self, verb: Verb, target: Target) -> Any:
        async with self._opening:
            try:
                if self._transport is None:
                    if not self.configured:
                        raise LookupError("neither KUBECONFIG nor a service account is there")
                    module = await anyio.to_thread.run_sync(import_module, "agent.kube.transport")
                    self._transport = await module.Transport.open(self._kubeconfig)
            except Exception as error:  # a bad kubeconfig fails in many ways
                source = self._kubeconfig or "the service account"
                raise ApiError(verb, target.resource, f"no credentials from {source}: {error}") from error
            return self._transport


def _headers(content: str = "json", accept: str = "json") -> dict[str, str]:
    return {
        "Accept": f"application/{accept}",
        "Content-Type": f"application/{content}",
        "User-Agent": f"gpu-node-agent/{__version__}",
    }


def _is_tls_failure(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, ssl.SSLError) or _is_tls_failure(error.__cause__))


async def _events(response: Any) -> AsyncIterator[Json]:
    rest = b""
    async for chunk in response.content.iter_any():
        *lines, rest = (rest + chunk).split(b"\n")
        for line in filter(None, lines):
            yield orjson.loads(line)


async def _refusal(verb: Verb, target: Target, response: Any) -> ApiError:
    detail = response.reason or "no reason given"
    with suppress(ValueError, LookupError, TypeError):
        detail = orjson.loads(await response.read())["message"]
    header = response.headers.get("Retry-After", "")
    retry_after = min(60, int(header)) if header.isdecimal() else 0
    return ApiError(verb, target.resource, str(detail), response.status, retry_after)


async def served_version(api: Api) -> str | None:
    """Return the newest known version that is served, such as `resource.k8s.io/v1`. Raises ApiError."""
    for version in VERSIONS:
        try:
            await api.call("get", Target("", group_version=f"{GROUP}/{version}"))
        except ApiError as error:
            if error.status != 404:
                raise
        else:
            return f"{GROUP}/{version}"
    return None
