"""Every problem that the agent can name. `docs/troubleshooting.md` is generated from this package."""

from agent.model.problems.domains import *
from agent.model.problems.dra import *
from agent.model.problems.driver import *
from agent.model.problems.host import *
from agent.model.problems.operation import *
from agent.model.problems.platforms import *
from agent.model.problems.repair import *
from agent.model.problems.tuning import *
from agent.model.problems.upgrade import *
from agent.model.problems.validation import *
from agent.model.problems.vfio import *

OF_THE_CONFIG = frozenset(problem.code for problem in (RULE_UNFIT, MIG_NOT_OFFERED, VFIO_REFUSED))  # noqa: F405
"""The errors that withhold a device, and yet say nothing against it."""
