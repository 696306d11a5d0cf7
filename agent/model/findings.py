"""How the agent explains itself: the same finding goes to the log, `status`, `doctor` and the Node."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum


class Severity(StrEnum):
    ERROR = "error"
    WARNING = "warning"
    INFO = "info"


@dataclass(frozen=True, slots=True)
class Finding:
    code: str
    severity: Severity
    message: str
    fix: str
    evidence: tuple[str, ...] = ()
    device: str | None = None
    """The UUID of the GPU or MIG device concerned. None means the whole node."""
    withholds: bool = False
    """While this stands, `device` (or every device) is not on offer."""


@dataclass(frozen=True, slots=True)
class Problem:
    """A kind of finding. Its code is stable, so alerts and scripts may match on it."""

    code: str
    severity: Severity
    meaning: str
    fix: str
    withholds: bool = False

    def found(
        self,
        message: str | None = None,
        *,
        device: str | None = None,
        evidence: Iterable[str] = (),
        fix: str | None = None,
    ) -> Finding:
        return Finding(
            self.code,
            self.severity,
            message or self.meaning,
            fix or self.fix,
            tuple(evidence),
            device,
            self.withholds,
        )


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    order = list(Severity)
    return sorted(findings, key=lambda finding: (order.index(finding.severity), not finding.withholds))
