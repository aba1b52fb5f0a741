"""One rank's work in `task=audit`."""

import time

from harness.config.settings import AuditConfig
from harness.loading.backends.config import BackendConfig
from harness.loading.config import LoaderConfig
from harness.tasks.audit.auditing import run_audit
from harness.tasks.audit.recording import Clock
from harness.tasks.audit.simulation import simulate
from harness.tasks.audit.task import AuditReport
from harness.trials.protocol import RankContext
from harness.trials.rank_group import join_ranks


def audit_rank(
    context: RankContext, config: LoaderConfig, options: AuditConfig, other: BackendConfig | None
) -> AuditReport | None:
    placement, heartbeat = context.placement, context.heartbeat
    peers = None if options.simulate_ranks else join_ranks(context, config)
    began = time.time()
    heartbeat.enter("opening the loader")
    clock = Clock(
        began + options.budget_s,
        lambda: heartbeat.enter("reading", (time.time() - began) / options.budget_s),
    )
    if peers:
        verdict = run_audit(config, options, other, placement, peers, clock)
    else:
        verdict = simulate(config, options.simulate_ranks, options.strict, placement.cores, clock)
    return AuditReport(verdict.audit, verdict.notes, verdict.files) if verdict else None
