"""Finds a Program's races, and the waits and barriers that are stronger than it needs."""

from pipelens.sim.pipeline.verifier.faults import longest_distinct_loop, verify
from pipelens.sim.pipeline.verifier.findings import Finding, FindingKind

__all__ = ["Finding", "FindingKind", "longest_distinct_loop", "verify"]
