"""States of version 1 that count rows which are now left out, or that `tokenizers` 0.x saved."""

from itertools import islice

import pytest

from harness import HarnessError, open_loader
from tests.compatibility.samples import read_sample

STATES = read_sample("states-v1-unlabelled.json")


def loader_for(name):
    return open_loader("data.tokenizer=bytes", *STATES[name]["overrides"])


def rows_of(loader, batches):
    steps = (loader.sample_id.ravel().tolist() for _ in batches)  # it has -1 for a filler
    return [[loader.describe(id_)["row"] for id_ in ids if id_ >= 0] for ids in steps]


@pytest.mark.parametrize(
    ("name", "left_out"),
    [
        ("switched off", {0, 3, 6, 9}),
        ("switched off, packed", {0, 3, 6, 9}),
        ("bad", {12, 13, 14}),
        ("bad, balanced", {12, 13, 14}),
        ("bad, long rows skipped", {13, 14}),
        ("unplaced", set()),
        ("tokenizers 0.22", set()),
    ],
)
def test_a_state_resumes_at_the_same_row_and_so_does_the_next_one(data, name, left_out):
    steps = STATES[name]["rows_of_each_step"]
    expected = [[row for row in rows if row not in left_out] for rows in steps]
    with loader_for(name) as loader:
        loader.load_state_dict(STATES[name]["state"])
        assert rows_of(loader, islice(loader, 1)) == expected[:1]
        state = loader.state_dict()
    with loader_for(name) as loader:
        loader.load_state_dict(state)
        assert rows_of(loader, loader) == expected[1:]


def test_a_state_that_packed_a_row_without_its_image_is_refused(data):
    with loader_for("unplaced, packed") as loader:
        with pytest.raises(HarnessError, match="another data"):
            loader.load_state_dict(STATES["unplaced, packed"]["state"])
