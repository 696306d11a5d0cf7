"""One row of the benchmark's table."""

from dataclasses import dataclass
from math import ceil
from statistics import median


@dataclass(frozen=True)
class Result:
    name: str
    samples: list[float]
    unit: str
    target: float | None = None
    """The most that the median should be."""

    def cells(self):
        middle = median(self.samples)
        high = sorted(self.samples)[ceil(len(self.samples) * 0.95) - 1] if len(self.samples) > 1 else None
        verdict = "" if self.target is None else "met" if middle <= self.target else "MISSED"
        figures = ("-" if n is None else f"{n:.3g} {self.unit}" for n in (middle, high, self.target))
        return self.name, *figures, verdict
