"""One rank's work in `task=scan`: read its share of the data, and note what is bad."""

from contextlib import closing

from harness.adapters.builtin import BuiltinAdapter
from harness.adapters.opening import open_adapter
from harness.system.notes import Notes
from harness.system.placement import Placement
from harness.system.progress import Progress
from harness.trials.protocol import Heartbeat, Report, TrialSpec
from harness.trials.rank_group import join_peers


def scan_rank(spec: TrialSpec, placement: Placement, heartbeat: Heartbeat) -> Report:
    peers = join_peers(spec, placement, heartbeat)
    heartbeat.enter("opening the loader")
    with closing(open_adapter(spec.loader, placement, Progress(), peers.group)) as adapter:
        assert isinstance(adapter, BuiltinAdapter)
        for step, _ in enumerate(adapter.epoch(0)):
            heartbeat.enter("reading", step / adapter.steps if adapter.steps else 0)
            peers.meet(False)
        skipped = peers.gather(adapter.loader.skipped)
    return Report(Notes({"bad_files": {path: why for own in skipped for path, why in own.items()}}))
