"""One rank's work in `task=scan`: read its share of the data, and note what is bad."""

from contextlib import closing

from harness.contracts.progress import Progress
from harness.contracts.workload import Notes
from harness.runner.peers import join_peers
from harness.runner.protocol import Pulse, Report, TrialSpec
from harness.subjects.opening import open_subject
from harness.subjects.ours import Ours
from harness.system.placement import Placement


def scan_rank(spec: TrialSpec, placement: Placement, pulse: Pulse) -> Report:
    peers = join_peers(spec, placement, pulse)
    pulse.enter("opening the loader")
    with closing(open_subject(spec.loader, placement, Progress(), peers.group)) as subject:
        assert isinstance(subject, Ours)
        for step, _ in enumerate(subject.epoch(0)):
            pulse.enter("reading", step / subject.steps if subject.steps else 0)
            peers.meet(False)
        skipped = peers.gather(subject.loader.skipped)
    return Report(Notes({"bad_files": {path: why for own in skipped for path, why in own.items()}}))
