"""The audit's checks: one module for each kind of finding.

Each has a function `check(evidence: Evidence) -> list[Finding]`, which runs no loader. To add a
check, write such a module and name it in one of the two lists in judge.py.
"""
