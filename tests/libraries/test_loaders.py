"""Each library's real loader is counted exactly, passes on two ranks, and is caught at fault."""

from pathlib import Path

import pytest

from harness.results.details import WORKER_KINDS
from tests.libraries import loaders
from tests.support.command import run
from tests.support.ranks import audit, bench, custom

pytestmark = pytest.mark.libraries

# The function in loaders.py, the kinds of failure that its fault causes, and whether the probe
# sees its workers.
CASES = {
    "trainer": ({"duplicated", "missing"}, True),
    "accelerated": ({"missing"}, True),
    "dispatched": ({"duplicated"}, True),
    "web_loader": ({"duplicated"}, True),
    "rebatched": ({"duplicated"}, True),
    "batched_shards": ({"duplicated"}, True),
    "streaming_loader": ({"duplicated", "missing"}, True),
    "streaming_dataset": ({"duplicated", "missing"}, True),
    "grain_loader": ({"duplicated", "missing"}, False),
    "grain_dataset": ({"duplicated", "missing"}, False),
    "graphs": ({"duplicated"}, True),
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    shards, chunks = tmp_path_factory.mktemp("shards"), tmp_path_factory.mktemp("chunks")
    loaders.write_shards(shards)
    loaders.write_chunks(chunks)

    def overrides(name, *options, **args):
        folder = chunks if name.startswith("streaming") else shards
        file = Path(loaders.__file__)
        if name in ("batched_shards", "streaming_dataset"):
            options += ("backend.workers=2", f"batch_size={loaders.BATCH}")
        return custom(f"{file}:{name}", *options, folder=folder, **args)

    return overrides


def failures(report):
    # litdata repeats samples when it is resumed, with or without the planted fault.
    found = {f.kind for f in report.audit.findings if f.severity == "failure"}
    return found - {"resume_mismatch"} if "Streaming" in report.notes.details["loader"] else found


@pytest.mark.parametrize("name", CASES)
def test_a_librarys_loader(name, target):
    kinds, shows_workers = CASES[name]
    timed = bench(*target(name, "measure.epochs=1"))
    assert timed.trial.samples == loaders.SIZE
    assert (timed.trial.amounts.get("transform_ns", 0) > 0) == shows_workers

    report = audit(*target(name), ranks=2)
    assert failures(report) == set(), report.audit.findings
    counts = report.audit.expected, report.audit.delivered
    assert counts == (loaders.SIZE, loaders.SIZE), report
    assert report.audit.verdict in ("pass", "fail") and not report.audit.duplicated
    assert set(WORKER_KINDS).isdisjoint(report.notes.details["unchecked"]) == shows_workers

    assert failures(audit(*target(name, fault=True), ranks=2)) == kinds


def test_accelerates_padding_is_a_warning_and_its_state_is_not_asked_for(target):
    report = audit(*target("accelerated", size=250), ranks=2)
    assert (report.audit.verdict, report.audit.expected, report.audit.delivered) == (
        "pass",
        250,
        256,
    )
    (finding,) = report.audit.findings
    assert (finding.kind, finding.severity, finding.count) == ("duplicated", "warning", 6)
    assert report.notes.details["has_state"] is False


@pytest.mark.parametrize(
    ("name", "args", "kinds"),
    [
        # accelerate's state does not bring back the shuffled order, so samples really are lost.
        ("accelerated", {"stateful": True}, {"resume_mismatch"}),
        ("grain_loader", {}, set()),
    ],
)
def test_a_librarys_state_is_resumed(name, args, kinds, target):
    report = audit(*target(name, **args), new_process=True)
    assert len(report.notes.details["resume_s"]) == 5
    assert failures(report) == kinds, report.audit.findings


def test_grains_batches_are_seen_behind_its_workers(target):
    timed = bench(*target("grain_loader", "measure.epochs=1", workers=1))
    assert timed.trial.samples == loaders.SIZE


@pytest.mark.parametrize("name", ["trainers_loader", "web_loader", "streaming_loader"])
def test_a_hidden_data_loader_takes_the_tuners_settings(name, target):
    timed = bench(*target(name, "measure.epochs=2", "data.rebuild=true", "backend.workers=4"))
    assert (timed.trial.samples, timed.notes.details["workers"]) == (2 * loaders.SIZE, 4)


def test_two_loaders_of_graphs_are_compared_graph_by_graph(target):
    against = f"audit.against={loaders.__file__}:graphs"
    report = audit(*target("graphs", against))
    assert report.audit.verdict == "pass"
    assert report.notes.details["against_loader"]["samples"] == loaders.SIZE


def test_accelerate_is_tuned_through_the_command(target, tmp_path):
    options = "task=tune", "tune.budget_s=40", "tune.seconds=0.3"
    details = run(tmp_path, *target("accelerated", *options, size=20_000)).result["details"]
    assert details["best"]["data.rebuild"] and details["diagnosis"]["stage_ms"]
