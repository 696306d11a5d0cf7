"""kubernetes-asyncio's credentials and transport, without its models.

Importing the package in the usual way loads a class for every Kubernetes type, which would add half to
the agent's memory. So its `__init__` modules are registered but never run. That leans on the package's
layout, which is why its major version is pinned.
"""

import os
import socket
import sys
from email.utils import parsedate_to_datetime
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any
from weakref import WeakSet

_PACKAGE = "kubernetes_asyncio"
# A watch sends nothing, so only probes show that its server has gone. These take 30 s to.
_KEEPALIVE = (
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 15),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
)


def _register_unexecuted(name: str) -> None:
    spec = find_spec(name)
    if name not in sys.modules and spec:
        sys.modules[name] = module = module_from_spec(spec)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)


def _import_without(name: str, unneeded: str) -> ModuleType:
    if unneeded in sys.modules:
        return import_module(name)
    sys.modules[unneeded] = ModuleType(unneeded)
    try:
        return import_module(name)
    finally:
        del sys.modules[unneeded]


for _part in ("", ".client", ".client.api", ".client.models", ".config"):
    _register_unexecuted(_PACKAGE + _part)
_client: Any = sys.modules[f"{_PACKAGE}.client"]
# It imports urllib3 for one method, which nothing calls.
_client.Configuration = _import_without(f"{_PACKAGE}.client.configuration", "urllib3").Configuration
_client.ApiClient = None  # the kubeconfig's loader imports the name, for a function that nothing calls
_rest = import_module(f"{_PACKAGE}.client.rest")


class Transport:
    """Sends HTTP requests with the credentials of a kubeconfig, or of the pod's service account."""

    def __init__(self, configuration: Any) -> None:
        self._configuration = configuration
        self._rest = _rest.RESTClientObject(configuration)
        self._responses = WeakSet[Any]()

    @classmethod
    async def open(cls, kubeconfig: str | None) -> "Transport":
        configuration = _client.Configuration()
        # Python 3.13 refuses the certificate chains of older managed clusters, which Go clients accept.
        configuration.disable_strict_ssl_verification = True
        if kubeconfig:
            await import_module(f"{_PACKAGE}.config.kube_config").load_kube_config(
                kubeconfig, client_configuration=configuration, persist_config=False
            )
        else:
            import_module(f"{_PACKAGE}.config.incluster_config").load_incluster_config(configuration)
        # Python does not match NO_PROXY's address ranges, so a pod's proxy would get the API's traffic.
        configuration.trust_env = bool(kubeconfig) and "KUBERNETES_SERVICE_HOST" not in os.environ
        return cls(configuration)

    async def send(
        self, method: str, path: str, query: dict[str, str], headers: dict[str, str], body: Any
    ) -> Any:
        """Return aiohttp's response, whatever its status. The caller sets a deadline, and releases it."""
        for credential in (await self._configuration.auth_settings()).values():
            headers = headers | {credential["key"]: credential["value"].strip()}
        url = self._configuration.host.rstrip("/") + path
        response = await self._rest.request(method, url, query, headers, body, _preload_content=False)
        self._responses.add(response)
        if "watch" in query and response.connection and (link := response.connection.transport):
            for option in _KEEPALIVE:
                link.get_extra_info("socket").setsockopt(*option)
        return response

    @staticmethod
    def time_of(response: Any) -> float:
        """Return when the server answered, by its own clock. Raises ValueError if it does not say."""
        return parsedate_to_datetime(response.headers.get("Date", "")).timestamp()

    async def close(self) -> None:
        for response in list(self._responses):
            response.close()  # aiohttp would leave its reader waiting, and so every watch deaf
        await self._rest.close()
