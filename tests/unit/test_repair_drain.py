"""A deleted pod that cannot be killed must not keep the node from the reboot that would end it."""

from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

from agent.kube.clock import ServerClock
from agent.plugins.repair import drain


async def test_a_deleted_pod_has_five_minutes_from_when_the_api_server_lists_no_other(monkeypatch):
    listed, clock = [], SimpleNamespace(now=1000)
    monkeypatch.setattr(drain, "monotonic", lambda: clock.now)
    context = Mock(api=AsyncMock(), ledger=AsyncMock())
    context.state.node.current.taints = [{"key": drain.TAINT, "effect": "NoSchedule"}]
    context.api.clock = ServerClock()
    context.api.call.return_value = {"items": listed}
    context.ledger.pods_besides.return_value = ["default/unkillable"]
    under_way = drain.NodeDrain(context)

    async def after(seconds):
        clock.now += seconds
        return await under_way.step()

    assert "default/unkillable" in await after(0)
    listed.append({"metadata": {"namespace": "default", "name": "late"}, "spec": {}})
    assert "default/late" in await after(400)
    listed.clear()
    assert "default/unkillable" in await after(0)
    assert "default/unkillable" in await after(299)
    assert await after(2) is None
