"""A stored loader state goes on with the same samples as in the release that saved it."""

import json
from itertools import islice

import numpy as np
import pytest

from harness import open_loader
from tests.compatibility.samples import changed_values, describe, ids_of, layout_of, read_sample

STATES = read_sample("states-v1.json") | read_sample("states-v1-330d1d5.json")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.dali] if "native" in name else []) for name in STATES],
)
@pytest.mark.parametrize("padding", [[], ["padding=mask"]], ids=["default", "mask"])
def test_a_stored_state_resumes_with_the_same_samples(data, name, padding):
    sample = STATES[name]
    ranks = {"rank": sample["rank"], "world_size": sample["world_size"]}
    is_short = not padding and "padding=repeat" not in sample["overrides"]
    tokenizer = ["data.tokenizer=bytes"] if "data=zoe_mix" in sample["overrides"] else []
    with open_loader(*padding, *tokenizer, *sample["overrides"], **ranks) as loader:

        def delivered(batches):
            """Return each batch with its ids, which leave out a short batch's filler."""
            return [(b, loader.sample_id if is_short else b["sample_id"]) for b in batches]

        def same_ids(pairs, stored):
            ids = [each.tolist() for _, each in pairs]
            return list(map(real, ids)) == list(map(real, stored)) if is_short else ids == stored

        loader.load_state_dict(sample["state"])
        loader.set_epoch(sample["state"]["epoch"])
        assert json.loads(json.dumps(loader.state_dict())).keys() >= sample["state"].keys()

        rest = delivered(loader)
        assert same_ids(rest, sample["rest_of_epoch"])
        if not is_short:
            assert not changed_values(sample["first_batch"], layout_of(rest[0][0]))
        if "labels" in sample and not is_short:
            assert [batch["label"].tolist() for batch, _ in rest] == sample["labels"]
            assert loader.classes == sample["classes"]
        description = describe(loader, sample["described_id"], data)
        assert not changed_values(sample["description"], description)
        assert same_ids(delivered(islice(loader, 3)), sample["next_epoch"])


def real(ids):
    return [id_ for id_ in np.ravel(ids).tolist() if id_ >= 0]


@pytest.mark.parametrize("sampler", ["chunked", "distributed", "sequential"])
def test_a_stored_state_of_overlapping_clips_resumes(data, sampler):
    sample = read_sample("state-v1.json")[sampler]
    clips = "data.path=videos", "data.size=32", "data.step=1"
    reading = f"sampler={sampler}", "seed=11", "batch_size=8", "backend.workers=0", "device=cpu"
    with open_loader(*clips, *reading, "padding=mask", rank=1, world_size=2) as loader:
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
