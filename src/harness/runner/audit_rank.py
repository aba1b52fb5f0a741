"""One rank's work in `task=audit`."""

import time

from harness.audit.auditing import run_audit
from harness.audit.recording import Clock
from harness.audit.simulation import simulate
from harness.runner.peers import join_peers
from harness.runner.protocol import Pulse, Report, TrialSpec
from harness.system.placement import Placement


def audit_rank(spec: TrialSpec, placement: Placement, pulse: Pulse) -> Report:
    options, other = spec.options
    peers = None if options.simulate_ranks else join_peers(spec, placement, pulse)
    began = time.time()
    pulse.enter("opening the loader")
    clock = Clock(
        began + options.budget_s,
        lambda: pulse.enter("reading", (time.time() - began) / options.budget_s),
    )
    if peers:
        verdict = run_audit(spec.loader, options, other, placement, peers, clock)
    else:
        verdict = simulate(
            spec.loader, options.simulate_ranks, options.strict, placement.cores, clock
        )
    return Report(verdict.notes, audit=verdict.audit, files=verdict.files) if verdict else Report()
