"""These faults make sure that MPS and IMEX daemons have clients, and take the agent away from them."""

from math import inf

from tests.chaos.churn import admit
from tests.chaos.faults.common import lasting, on_every_node
from tests.chaos.faults.driver import swap_driver
from tests.chaos.faults.holders import make_room
from tests.chaos.faults.processes import kill_agent, replace_agent
from tests.chaos.intent import Tenant
from tests.chaos.scenario import CHANNEL, CLAIM, DRIVERS, MPS
from tests.chaos.world import ViolationError

_WITH_IMEX = DRIVERS[1:]


def join_domain(world, random):
    """Start a member of the ComputeDomain, which stays for a few more faults."""
    world.repair("domain")
    _get_a_driver(world, random, _WITH_IMEX)
    _run(world, member := Tenant(world.new_name("member"), CHANNEL, leaves_at=inf))
    lasting(world, random, "domain", lambda: world.drain([member.name]))


@on_every_node
def replace_agent_under_daemons(world, random):
    """Replace the agent's pod under an MPS replica, an MPS claim and a job that spans all nodes.

    `no_disturbance` checks that each keeps the very daemon that it began with.
    """
    # IMEX daemons connect only to peers of their own version.
    _get_a_driver(world, random, _WITH_IMEX[-1:] if world.fleet.size > 1 else _WITH_IMEX)
    make_room(world, "mps", MPS, 1)
    make_room(world, "mps", CLAIM, 5)
    world.drain([*world.needing_the_module(), *(each.pod for each in world.machine.holders(5))])
    _run(world, Tenant(world.new_name("replica"), MPS), Tenant(world.new_name("claim"), CLAIM, "mps"))
    join_domain(world, random)
    world.meet()
    peers = world.fleet.size - 1 if world.machine.has_clique else 0
    if peers:
        world.until("the peers' daemons", lambda: len(world.sim.import_memory()) == peers)
    world.meet()
    for strike in (replace_agent, *random.choice([(), (kill_agent,)])):
        strike(world, random)
        world.settle()
    world.meet()
    if peers and list((imports := world.sim.imports()).values()) != ["intact"] * peers:
        raise ViolationError([f"no_disturbance: the job's imports from its peers are {imports}"])
    world.meet()


def _get_a_driver(world, random, versions):
    if world.machine.driver not in versions:
        swap_driver(world, random, versions)
        world.settle()


def _run(world, *tenants):
    for tenant in tenants:
        admit(world, tenant)
    world.until(
        "the pods to run", lambda: world.tend_pods() or all(world.containers_of(it.name) for it in tenants)
    )
