"""`off_plan`: a built-in backend delivered other samples than its sampler planned.

Either their ids differ, or their content is not what reading them alone gives.
"""

from harness.results.result import Finding
from harness.tasks.audit.evidence import Evidence
from harness.tasks.audit.findings import make_finding

_FIX = "Try another backend, and report it."


def check(evidence: Evidence) -> list[Finding]:
    if count := sum(log.off_plan for log in evidence.logs):
        ranks = [log.rank for log in evidence.logs if log.off_plan]
        what = f"{count:,} slots strayed from the plan"
        return [make_finding("off_plan", what, _FIX, fails=True, count=count, ranks=ranks)]
    if places := evidence.misread:
        what = "Delivered samples differ from the same samples when they are read alone"
        return [
            make_finding(
                "off_plan", what, _FIX, fails=True, count=len(places), examples=places, ranks=[0]
            )
        ]
    return []
