"""One rank's work in `task=scan`. It is apart from the task, whose process never imports torch."""

from contextlib import closing

from harness.adapters.opening import open_adapter
from harness.loading.config import LoaderConfig
from harness.system.progress import Progress
from harness.trials.protocol import RankContext
from harness.trials.rank_group import join_ranks


def scan_rank(context: RankContext, config: LoaderConfig) -> dict[str, str]:
    """Read this rank's part of the data, and return the bad files and rows, with the reasons."""
    ranks = join_ranks(context, config)
    context.heartbeat.enter("opening the loader")
    with closing(open_adapter(config, context.placement, Progress(), ranks.group)) as adapter:
        for step, _ in enumerate(adapter.epoch(0)):
            context.heartbeat.enter("reading", step / adapter.steps if adapter.steps else 0)
            ranks.meet(False)
        return adapter.plan.skipped() if adapter.plan else {}
