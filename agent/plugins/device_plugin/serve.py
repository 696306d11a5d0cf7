"""One endpoint for each resource on offer."""

from functools import partial

import anyio

from agent.host.notify import watch_directory
from agent.model.roles import DRA_DRIVER
from agent.plugin import Context, Offers
from agent.plugins.device_plugin.endpoint import (
    Endpoint,
    SocketsChanged,
    kubelet_directory,
    remove_old_sockets,
)
from agent.plugins.device_plugin.settings import DevicePluginSettings

# A resource that has lost its last device lingers, so that the kubelet gets the empty list. Hanging up
# instead would leave its capacity on the Node for five minutes.
_LINGER_SECONDS = 2


async def serve_resources(context: Context[DevicePluginSettings]) -> None:
    endpoints: dict[str, Endpoint] = {}
    gone_since: dict[str, float] = {}

    def announce() -> None:
        context.serving(name for name, endpoint in endpoints.items() if endpoint.heard)

    remove_old_sockets(context)
    async with anyio.create_task_group() as tasks:
        wake = partial(context.bus.publish, SocketsChanged())
        tasks.start_soon(partial(watch_directory, partial(kubelet_directory, context), wake, suffix=".sock"))
        with context.bus.subscribe(Offers) as changes:
            while True:
                await changes.wait(_LINGER_SECONDS if gone_since else None)
                now, offered = anyio.current_time(), context.offers.resources.keys() - {DRA_DRIVER}
                for name in offered - endpoints.keys():
                    endpoints[name] = Endpoint(context, name, announce)
                    tasks.start_soon(endpoints[name].run)
                gone_since = {name: gone_since.get(name, now) for name in endpoints.keys() - offered}
                for name, since in gone_since.items():
                    if now - since >= _LINGER_SECONDS:
                        await endpoints.pop(name).stop()
