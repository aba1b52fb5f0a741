"""What a stream holds: one epoch of it on a lone rank, with no more than one worker."""

from contextlib import closing

from harness.audit.ledger import Ledger
from harness.audit.recording import Clock, record_epoch
from harness.contracts.progress import Progress
from harness.loader.config import LoaderConfig
from harness.subjects.data_loader import Probed
from harness.subjects.opening import open_subject
from harness.subjects.pretending import pretending
from harness.subjects.subject import Traits


def needs_reference(traits: Traits, world_size: int) -> bool:
    is_split = world_size > 1 or traits.workers > 1
    return is_split and traits.is_stream and traits.size is None


def record_reference(config: LoaderConfig, cores: int, clock: Clock) -> Ledger:
    with pretending(0, 1, cores) as alone:
        with closing(open_subject(config, alone, Progress(), deep=True)) as subject:
            if isinstance(subject, Probed):
                workers = min(1, subject.loader.num_workers)
                vars(subject.loader).update(num_workers=workers, drop_last=False)
            return record_epoch(subject, 0, 0, clock)
