"""One rank's work in `task=audit`."""

import time

from harness.system.placement import Placement
from harness.tasks.audit.auditing import run_audit
from harness.tasks.audit.recording import Clock
from harness.tasks.audit.simulation import simulate
from harness.trials.protocol import Heartbeat, Report, TrialSpec
from harness.trials.rank_group import join_peers


def audit_rank(spec: TrialSpec, placement: Placement, heartbeat: Heartbeat) -> Report:
    options, other = spec.options
    peers = None if options.simulate_ranks else join_peers(spec, placement, heartbeat)
    began = time.time()
    heartbeat.enter("opening the loader")
    clock = Clock(
        began + options.budget_s,
        lambda: heartbeat.enter("reading", (time.time() - began) / options.budget_s),
    )
    if peers:
        verdict = run_audit(spec.loader, options, other, placement, peers, clock)
    else:
        verdict = simulate(
            spec.loader, options.simulate_ranks, options.strict, placement.cores, clock
        )
    return Report(verdict.notes, audit=verdict.audit, files=verdict.files) if verdict else Report()
