"""The judge's verdicts on evidence that was recorded from real loaders. No loader runs.

Each file in recorded/samples/ holds a `SampleEvidence`, less the fields with default values, and
its `Audit`. Those named audit-* come from the loaders in tests/support/user_loaders.py, and those
named watch-* from watched scripts on one or two ranks.
"""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from harness.adapters.base import LoaderTraits
from harness.evidence.epoch_log import Column, EpochLog, SampleHashes, Totals
from harness.evidence.samples import (
    Divergence,
    RankDataset,
    ResumeOutcome,
    SampleEvidence,
    SingleRankPass,
    Swaps,
)
from harness.results.result import Audit
from harness.verdicts.judge import judge

RECORDED = sorted(Path(__file__).with_name("recorded").glob("samples/*.json"))


def reader(record_type, **readers):
    """Return a function that builds a record from JSON, with a reader for each nested field."""

    def read(fields):
        return record_type(
            **{name: readers[name](v) if name in readers else v for name, v in fields.items()}
        )

    return read


def list_of(read):
    return lambda values: [read(value) for value in values]


def by_number(read):
    return lambda values: {int(key): read(value) for key, value in values.items()}


COLUMNS = "keys", "content_hashes", "label_hashes", "step_sizes", "step_workers", "step_costs"
read_log = reader(
    EpochLog,
    **dict.fromkeys(COLUMNS, Column),
    integer_fields=lambda fields: {name: Column(values) for name, values in fields.items()},
    batches_made=lambda counts: Counter(by_number(int)(counts)),
    random_streams=by_number(dict),
    copied_bytes=by_number(int),
    id_names=by_number(str),
    totals=reader(Totals),
    hashes_by_index=by_number(reader(SampleHashes)),
)
read_traits = reader(LoaderTraits, indices=np.array)
read_evidence = reader(
    SampleEvidence,
    epochs=list_of(list_of(read_log)),
    traits=read_traits,
    datasets=list_of(reader(RankDataset, indices=np.array)),
    single_rank=reader(SingleRankPass, traits=read_traits, reference=read_log),
    plan=lambda fields: read_evidence(fields),
    swaps=reader(Swaps),
    resumes=list_of(reader(ResumeOutcome, divergence=reader(Divergence))),
)


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: path.stem)
def test_recorded_evidence_gets_its_verdict(path):
    recorded = json.loads(path.read_text())
    found, expected = judge(read_evidence(recorded["evidence"])).audit, Audit(**recorded["audit"])
    assert found.model_dump(exclude={"not_checked"}) == expected.model_dump(exclude={"not_checked"})
