"""What a validation found."""

import math
from dataclasses import dataclass
from typing import Any

from pipelens.reference.bound import Verdict

_FAILURES_SHOWN = 10


@dataclass(frozen=True)
class Failure:
    """A case that went wrong."""

    case: str
    reason: str
    worst: Verdict | None = None
    """Its worst element, if C holds wrong values: `index`, `got`, `expected` and `allowed`."""

    def to_dict(self) -> dict[str, Any]:
        """The failure as JSON types. Values that JSON lacks, such as NaN, become text."""
        worst: dict[str, Any] | None = None
        if self.worst:
            values = {"got": self.worst.got, "expected": self.worst.expected, "allowed": self.worst.allowed}
            worst = {"index": list(self.worst.index)}
            worst |= {name: value if math.isfinite(value) else str(value) for name, value in values.items()}
        return {"case": self.case, "reason": self.reason, "worst": worst}

    def __str__(self) -> str:
        return f"{self.case}: {self.reason}"


@dataclass(frozen=True)
class Validation:
    """What `validate` found."""

    kernel: str
    where: str
    """What ran the kernel: a GPU by its name, the host, or the interpreter."""
    cases: int
    """How many ran."""
    skipped: int
    """How many more the kernel declined."""
    failures: list[Failure]

    @property
    def failed(self) -> int:
        """How many cases went wrong."""
        return len(self.failures)

    def to_dict(self) -> dict[str, Any]:
        """The result as JSON types."""
        return {
            "kernel": self.kernel,
            "where": self.where,
            "cases": self.cases,
            "failed": self.failed,
            "skipped": self.skipped,
            "failures": [failure.to_dict() for failure in self.failures],
        }

    def __str__(self) -> str:
        count = f"{self.failed} of {self.cases} cases FAILED" if self.failed else f"all {self.cases} cases passed"
        lines = [f"{self.kernel}: {count} on {self.where}."]
        if self.skipped:
            lines.append(f"Skipped {self.skipped} more, whose operands the kernel does not serve.")
        lines += [f"- {failure}" for failure in self.failures[:_FAILURES_SHOWN]]
        if self.failed > _FAILURES_SHOWN:
            lines.append(f"... and {self.failed - _FAILURES_SHOWN} more failures.")
        return "\n".join(lines)
