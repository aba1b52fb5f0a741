"""Every kind of target is benched and audited, on its real library."""

import pytest
import torch

from harness import HarnessError, open_loader
from tests.support.images import photos, write_files
from tests.support.ranks import LOADERS, audit, bench, custom

EXAMPLES = LOADERS.parents[2] / "examples"
FEW = "batch_size=5", "backend.workers=2"


@pytest.mark.parametrize(
    ("target", "ranks", "samples", "resumes"),
    [
        (custom("Rows", *FEW), 3, 64, True),
        (custom("Rows", *FEW, "backend.persistent=false", "backend.threads=2", size=3), 4, 3, True),
        pytest.param(
            custom("Rows", *FEW, "backend=dali_cpu"),
            2,
            64,
            True,
            marks=[pytest.mark.dali, pytest.mark.slow],
        ),
        (custom("Rows", *FEW, f"data.collate={LOADERS}:as_lists", "data.limit=20"), 1, 20, True),
        (custom("hub_rows", *FEW, "data.id_key=id"), 2, 64, True),
        (custom("hub_rows", "backend.workers=0", streaming=True), 1, 64, True),
        (custom("stateful"), 1, 64, True),
        (custom("stateful", "data.rebuild=true", "backend.workers=0"), 1, 64, True),
        (custom("nodes"), 2, 64, True),
        pytest.param(custom("data_module"), 2, 64, False, marks=pytest.mark.slow),
        (custom("ragged"), 1, 20, False),
        (custom("spent"), 1, 64, False),
        (
            custom(f"{EXAMPLES}/pytorch_loader.py:loader", "data.set_epoch=true", size=256),
            2,
            256,
            False,
        ),
    ],
    ids=lambda value: (
        " ".join(value[1:]).replace(str(LOADERS.parents[2]), "")[-60:]
        if isinstance(value, tuple)
        else ""
    ),
)
def test_a_sound_target(target, ranks, samples, resumes):
    report = audit(*target, ranks=ranks)
    assert (report.audit.verdict, report.audit.findings) == ("pass", []), report.notes
    assert report.audit.delivered == samples
    assert bool(report.notes.details["resume_s"]) == resumes
    trial = bench(*target, "measure.epochs=2", ranks=ranks).trial
    assert trial.samples == 2 * samples


def test_a_shuffled_datasets_stream_loses_rows_when_it_resumes():
    target = f"{EXAMPLES}/huggingface_stream.py:loader"
    report = audit(*custom(target, "data.set_epoch=true", "data.id_key=id")).audit
    finding = {finding.kind: finding for finding in report.findings}["resume_mismatch"]
    assert (report.verdict, report.missing, report.duplicated) == ("fail", 0, 0)
    assert "in mid-epoch" in finding.message and "lost" in finding.message and finding.examples
    assert audit(*custom(target, "data.set_epoch=true", buffer=0)).audit.findings == []


@pytest.mark.dali
def test_dalis_default_last_batch_repeats_samples(tmp_path):
    target = custom(f"{EXAMPLES}/dali_pipeline.py:pipeline", root=write_files(tmp_path, photos()))
    report = audit(*target).audit
    finding = {finding.kind: finding for finding in report.findings}["duplicated"]
    assert (report.verdict, report.expected, finding.count) == ("pass", 21, 3)
    assert bench(*target, "measure.seconds=0.2").trial.samples


def test_a_bench_counts_what_it_can_and_never_hangs_on_uneven_ranks():
    trial = bench(*custom("uneven", "measure.epochs=1"), ranks=2).trial
    assert (trial.samples, trial.audit.verdict) == (22, "fail")
    trial = bench(*custom("endless", "measure.seconds=0.2")).trial
    assert (trial.samples, trial.audit.verdict) == (4 * trial.steps, "unchecked")


@pytest.mark.parametrize("name", ["raising", "Raising"])
def test_an_exception_shows_the_users_traceback(name):
    with pytest.raises(HarnessError, match=r"(?s)ZeroDivisionError.*user_loaders.py.*1 / \(index"):
        bench(*custom(name, "measure.epochs=1"))


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (custom("absent"), "has no `absent`. It has: .*replayed"),
        (custom("no.such.module:x"), "no module no.such.module"),
        (custom("no/file.py:x"), "no file .*no/file.py"),
        (custom("os:sep"), "gives a str, which is no dataset"),
        (custom("Rows", colour=1), r"takes \(size\).*colour"),
        (custom("replayed", "data.id_key=name"), "not in the batch, which has: id, x"),
        (custom("ragged", "data.rebuild=true"), "Only a torch DataLoader"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_target_says_what_was_looked_for(target, message):
    with pytest.raises(HarnessError, match=message):
        audit(*target)


def test_a_dataset_is_a_loader_to_train_with():
    with open_loader(*custom("Raising", *FEW, "data.on_error=skip"), "device=cpu") as loader:
        batches = list(loader)
        assert [list(loader.skipped), len(batches)] == [[f"{LOADERS}:Raising row 9"], 13]
    assert all(torch.equal(batch["id"], batch["sample_id"]) for batch in batches)
