"""A stored loader state goes on with the same samples as in the release that saved it."""

import json
from itertools import islice

import pytest

from harness import open_loader
from tests.compatibility.samples import changed_values, describe, ids_of, layout_of, read_sample

STATES = read_sample("states-v1.json") | read_sample("states-v1-330d1d5.json")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.dali] if "native" in name else []) for name in STATES],
)
def test_a_stored_state_resumes_with_the_same_samples(data, name):
    sample = STATES[name]
    ranks = {"rank": sample["rank"], "world_size": sample["world_size"]}
    with open_loader(*sample["overrides"], **ranks) as loader:
        loader.load_state_dict(sample["state"])
        loader.set_epoch(sample["state"]["epoch"])
        assert json.loads(json.dumps(loader.state_dict())).keys() >= sample["state"].keys()

        batches = list(loader)
        assert ids_of(batches) == sample["rest_of_epoch"]
        assert not changed_values(sample["first_batch"], layout_of(batches[0]))
        if "labels" in sample:
            assert [batch["label"].tolist() for batch in batches] == sample["labels"]
            assert loader.classes == sample["classes"]
        description = describe(loader, sample["described_id"], data)
        assert not changed_values(sample["description"], description)
        assert ids_of(islice(loader, 3)) == sample["next_epoch"]


@pytest.mark.parametrize("sampler", ["chunked", "distributed", "sequential"])
def test_a_stored_state_of_overlapping_clips_resumes(data, sampler):
    sample = read_sample("state-v1.json")[sampler]
    clips = "data.path=videos", "data.size=32", "data.step=1"
    reading = f"sampler={sampler}", "seed=11", "batch_size=8", "backend.workers=0", "device=cpu"
    with open_loader(*clips, *reading, rank=1, world_size=2) as loader:
        loader.load_state_dict(sample["state"])
        assert ids_of(loader) == sample["rest"]


def test_a_stored_state_of_a_stream_resumes_with_the_same_tokens(tmp_path):
    sample, corpus = read_sample("stream-state-v1.json"), tmp_path / "a.txt"
    corpus.write_bytes("".join(f"{text}\n" for text in sample["documents"]).encode())
    reading = "batch_size=8", "backend.workers=0", "device=cpu"
    with open_loader("data=pinyin_stream", f"data.path={corpus}", *reading) as loader:
        loader.load_state_dict(sample["state"])
        batch = next(iter(loader))
    assert {key: batch[key].tolist() for key in sample["next"]} == sample["next"]
