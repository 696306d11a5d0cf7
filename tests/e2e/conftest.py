"""Each worker has one node. A test finds it with no driver, agent, pods or labels, and with CDI on."""

from pathlib import Path

import pytest

from tests.e2e.harness import evidence
from tests.e2e.harness.claims import ALPHA_GATES
from tests.e2e.harness.cleanup import clean
from tests.e2e.harness.node import running_node
from tests.e2e.harness.release import Release
from tests.e2e.harness.shell import LAB, run
from tests.e2e.harness.simulator import Simulator

pytest.register_assert_rewrite("tests.e2e.harness.expectations")


def pytest_itemcollected(item):
    # The first test also pays for installing the tools and building the images.
    item.add_marker(pytest.mark.timeout(900))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.when == "call" and "node" in item.funcargs:
        report.sections.extend(evidence.collect(item.funcargs["node"]))
    return report


@pytest.fixture(scope="session")
def tools():
    return Path(run(LAB / "install-tools").splitlines()[-1])


@pytest.fixture(scope="session")
def shared_node(tools):
    with running_node() as node:
        yield node


@pytest.fixture
def node(shared_node):
    yield shared_node
    clean(shared_node)


@pytest.fixture(scope="module")
def alpha_node(tools):
    """A second node, with DRA's alpha gates on."""
    with running_node(gates=ALPHA_GATES) as node:
        yield node


@pytest.fixture
def release(node):
    return Release(node)


@pytest.fixture
def sim(node):
    return Simulator(node)


@pytest.fixture(params=[True, False], ids=["cdi-on", "cdi-off"])
def cdi(request, node):
    """Run the test once with containerd's CDI support, and once without."""
    node.use_runtime(cdi=request.param)
    return request.param
