"""The samples that a corpus gives, on any number of ranks and workers."""

import os
from collections import Counter

import numpy as np
import pytest
import torch
from pypinyin import lazy_pinyin
from pypinyin.constants import PINYIN_DICT

from harness import HarnessError
from harness.loading.data.pinyin_stream.batch import cut_spans
from tests.support.command import run
from tests.support.corpora import characters, documents, readable, stream, write_corpus
from tests.support.loading import CPU_BACKENDS, ids_of, real_ids

TEXTS = documents(400)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("语料 a=1")
    for number, name in enumerate(["a.JSONL", "b/c.txt", "d.jsonl.gz", "e.txt.gz", "f.parquet"]):
        write_corpus(folder / name, TEXTS[number::5])
    (folder / "README.txt").write_text("这不是语料")
    return folder


def assert_same(first, second):
    assert ids_of(first) == ids_of(second)
    for a, b in zip(first, second, strict=True):
        assert all(torch.equal(a[key], b[key]) for key in a)


@pytest.mark.parametrize(
    ("name", "world", "workers", "sampler"),
    [
        pytest.param("", 1, 2, "chunked", marks=pytest.mark.slow),
        ("", 3, 0, "chunked"),
        pytest.param("", 2, 0, "sequential", marks=pytest.mark.slow),
        pytest.param("a.JSONL", 7, 0, "chunked", marks=pytest.mark.slow),
        ("d.jsonl.gz", 2, 3, "chunked"),
        ("f.parquet", 2, 2, "chunked"),
    ],
)
def test_each_character_is_a_target_once_and_each_span_ends_once(
    mixed, name, world, workers, sampler
):
    seen, ends, sources = Counter(), Counter(), {}
    options = f"backend.workers={workers}", f"sampler={sampler}"
    for rank in range(world):
        with stream(mixed / name, *options, rank=rank, world_size=world) as loader:
            by_id = characters(loader)
            for batch in loader:
                ids, labels = batch["sample_id"].tolist(), batch["labels"].tolist()
                for id_, label in zip(ids, labels, strict=True):
                    if id_ < 0:
                        assert label == -100
                        continue
                    sample = loader.describe(id_)
                    span = sample["path"], sample["line"], sample["offset"]
                    sources[span] = sample["span"]
                    if label:
                        assert by_id[label] == sample["span"][sample["chosen"]]
                        seen[(*span[:2], sample["offset"] + sample["chosen"])] += 1
                    else:
                        ends[span] += 1
    files = {"a.JSONL": 0, "c.txt": 1, "d.jsonl.gz": 2, "e.txt.gz": 3, "f.parquet": 4}
    assert set(seen.values()) == set(ends.values()) == {1}
    assert ends.keys() == sources.keys()
    assert len(seen) == readable(TEXTS[files[name] :: 5] if name else TEXTS).total()
    for (path, line, offset), span in sources.items():
        assert TEXTS[files[os.path.basename(path)] :: 5][line - 1][offset:].startswith(span)
    assert set(map(len, sources.values())) == set(range(1, 8))


def test_a_row_holds_the_context_the_typing_and_the_history(tmp_path):
    text = "长" * 200 + "a😀银行，行走的女儿" + "城" * 50
    with stream(
        write_corpus(tmp_path / "a.txt", [text]), "batch_size=1024", "padding=mask"
    ) as loader:
        (batch,) = loader
        ids = loader.workload._vocabulary.ids
        spelled = {}
        for row, id_ in enumerate(real_ids([batch])):
            sample = loader.describe(id_)
            start, end = sample["offset"], sample["offset"] + len(sample["span"])
            spelled |= dict(zip(range(start, end), sample["syllables"], strict=True))
            typed, after = sample["typed"], text[end : end + 32]
            before = text[:start][-(124 - len(typed) - len(after)) :]
            parts = [[*ids[list(map(ord, part))], 3] for part in (before, typed, after)]
            parts[0].insert(0, 2)
            mask = batch["attention_mask"][row]
            assert batch["input_ids"][row][mask].tolist() == sum(parts, [])  # noqa: RUF017
            assert not batch["input_ids"][row][~mask].any()
            kinds = [kind for kind, part in enumerate(parts) for _ in part]
            assert batch["token_type_ids"][row][mask].tolist() == kinds
            chosen = [ids[ord(c)] for c in sample["span"][: sample["chosen"]]]
            assert batch["history"][row].tolist() == chosen + [0] * (8 - len(chosen))
    assert [spelled[at] for at in (202, 203, 205, 206, 208)] == ["yin", "hang", "xing", "zou", "nv"]
    padding = batch["sample_id"] < 0
    assert padding.any() and not batch["attention_mask"][padding].any()


@pytest.mark.parametrize(("odds", "expected"), [((1, 0, 0), "yinhang"), ((0, 1, 0), "yh")])
def test_the_odds_choose_how_spans_are_typed(odds, expected):
    assert cut_spans(["银行"], odds, 0, 0).typed.tobytes().decode() == expected
    mixes = {cut_spans(["银行"], (0, 0, 1), 0, epoch).typed.tobytes() for epoch in range(40)}
    assert mixes == {b"yinhang", b"yh", b"yhang", b"yinh"}


def readings(text):
    """Return each character's reading, by its position in the text."""
    spans = cut_spans([text], (1, 0, 0), 0, 0)
    places = [
        start + n for start, k in zip(spans.starts, spans.lengths, strict=True) for n in range(k)
    ]
    spelled = (letters.tobytes().rstrip(b"\0").decode() for letters in spans.syllables)
    return dict(zip(places, spelled, strict=True))


def pypinyins(text):
    spelled = lazy_pinyin(text, errors=lambda rest: [""] * len(rest))
    return {at: syllable for at, syllable in enumerate(spelled) if syllable}


def test_readings_are_pypinyins_on_the_whole_text():
    for text in TEXTS[:100]:
        assert readings(text) == pypinyins(text)
    assert all(
        syllable.isalpha() for syllable in readings(" ".join(map(chr, PINYIN_DICT))).values()
    )


@pytest.mark.slow
def test_real_polyphones_are_read_as_well_as_by_pypinyin(real_samples):
    sentences, labels = (
        (real_samples / f"text/polyphones.{end}").read_text("utf-8").splitlines()
        for end in ("sent", "lb")
    )
    right = Counter()
    for sentence, label in zip(sentences, labels, strict=True):
        for reader in (readings, pypinyins):
            reading = reader(sentence.replace("▁", "")).get(sentence.index("▁"))
            right[reader.__name__] += reading == label[:-1].replace("u:", "v")
    assert right["readings"] >= right["pypinyins"] > 0.9 * len(labels)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_workers_and_backends_change_nothing_and_epochs_do(mixed, backend):
    with stream(mixed) as plain, stream(mixed, f"backend={backend}", "backend.workers=2") as other:
        epochs = [list(plain), list(plain)]
        for epoch in epochs:
            assert_same(epoch, list(other))
        assert other.notes.details.get("dali_stages", "transport only") == "transport only"
    assert not torch.equal(epochs[0][0]["labels"], epochs[1][0]["labels"])


@pytest.mark.slow
def test_spawned_workers_read_the_same(mixed):
    with (
        stream(mixed) as plain,
        stream(mixed, "backend.workers=1", "backend.start_method=spawn") as other,
    ):
        assert_same(list(plain), list(other))


@pytest.mark.parametrize("cap", [pytest.param("null", marks=pytest.mark.slow), "5000"])
def test_resuming_is_exact_and_reads_nothing_before_its_window(mixed, cap, monkeypatch):
    options = "sampler.interleave=3", f"data.max_samples={cap}"
    with stream(mixed, *options) as loader:
        loader.set_epoch(1)
        batches, states = zip(*((batch, loader.state_dict()) for batch in loader), strict=True)
        following = list(loader)
    with stream(mixed, *options) as resumed:
        read, pieces = resumed.workload.read, []
        monkeypatch.setattr(
            resumed.workload, "read", lambda chunk: pieces.append(chunk) or read(chunk)
        )
        for step in (0, 17, len(states) // 2, len(states) - 2, len(states) - 1):
            pieces.clear()
            resumed.load_state_dict(states[step])
            resumed.set_epoch(1)
            assert_same(list(resumed), batches[step + 1 :])
        assert len(pieces) <= 3
        assert_same(list(resumed), following)
        resumed.load_state_dict(states[3] | {"bookmark": None})
        with pytest.raises(HarnessError, match="damaged"):
            list(resumed)


@pytest.mark.slow
def test_max_samples_caps_the_whole_job():
    with stream(
        "null", "data.generated=true", "batch_size=1024", "data.max_samples=16384"
    ) as loader:
        batches = list(loader)
        assert (len(loader), len(batches), len(set(real_ids(batches)))) == (16, 16, 16384)
    ranks = []
    for rank in range(3):
        with stream(
            "null", "data.generated=true", "data.max_samples=1000", rank=rank, world_size=3
        ) as loader:
            ranks.append(list(loader))
    assert list(map(len, ranks)) == [6, 6, 6]
    assert len({id_ for batches in ranks for id_ in real_ids(batches)}) == 1000


def test_a_stream_has_no_length_and_can_drop_its_last_batch(mixed):
    with stream(mixed, "drop_last=true") as loader:
        assert np.min(ids_of(loader)) >= 0
        with pytest.raises(TypeError, match="max_samples"):
            len(loader)


@pytest.mark.parametrize("sampler", ["distributed", "flop_balance"])
def test_a_sampler_that_needs_every_sample_is_refused(mixed, sampler):
    with pytest.raises(HarnessError, match="can't order a stream"):
        stream(mixed, f"sampler={sampler}")


def test_a_bert_vocabulary(tmp_path):
    tokens = ["[PAD]", "银", "[UNK]", "[CLS]", "[SEP]", "行", "y", "h"]
    (tmp_path / "vocab.txt").write_text("\r\n".join(tokens), "utf-8-sig")
    corpus = write_corpus(tmp_path / "corpus/a.txt", ["银行家"])
    with stream(corpus, f"data.vocabulary={tmp_path / 'vocab.txt'}") as loader:
        (batch,) = loader
    assert sorted(label for label in batch["labels"].tolist() if label > 0) == [1, 2, 5]
    assert batch["input_ids"][0, 0] == 3


@pytest.mark.slow
def test_the_command_on_ranks_with_unequal_amounts_of_text(tmp_path):
    path = write_corpus(tmp_path / "data/a.txt", TEXTS + ["English"] * 2000)
    options = "ranks=2", "batch_size=64", "measure.epochs=1", "measure.repeats=1"
    result = run(
        tmp_path, "data=pinyin_stream", f"data.path={path}", "sampler=sequential", *options
    ).result
    metrics, audit = result["metrics"], result["audit"]
    assert (audit["verdict"], audit["delivered"]) == ("pass", audit["expected"])
    assert audit["padded"] > 64
    assert round(audit["delivered"] * (1 - metrics["label_0_share"])) == readable(TEXTS).total()
    assert 0 < metrics["characters_per_s"] < metrics["samples_per_s"]["mean"]
