"""Each way of gathering evidence finds its fault in a real loader, and passes the corrected twin.

tests/verdicts/test_recorded_samples.py judges many more faults, on recorded evidence.
"""

import re

import pytest

from tests.support.ranks import audit, custom

SET_EPOCH = "data.set_epoch=true"
BY_ID = "data.id_key=id"
slow = pytest.mark.slow


def kinds(report):
    return {finding.kind for finding in report.audit.findings}


@pytest.mark.parametrize(
    ("name", "args", "options", "ranks", "verdict", "expected"),
    [
        ("seeded_by_rank", {}, [], 2, "fail", {"duplicated", "missing"}),
        ("uneven", {}, [], 2, "fail", {"uneven_steps"}),
        ("shard_per_rank", {}, [], 2, "fail", {"missing"}),
        pytest.param("shard_per_rank", {}, [BY_ID], 2, "fail", {"missing"}, marks=slow),
        pytest.param("listed_indices", {}, [], 2, "fail", {"missing"}, marks=slow),
        pytest.param("dropped_by_collate", {}, [], 1, "fail", {"missing"}, marks=slow),
        ("copied_generator", {}, [], 1, "pass", {"same_random_across_workers"}),
        pytest.param(
            "word_dropout", {}, [BY_ID], 1, "pass", {"same_random_across_workers"}, marks=slow
        ),
        pytest.param(
            "persistent",
            {},
            [SET_EPOCH],
            1,
            "pass",
            {"same_order_every_epoch", "stale_epoch"},
            marks=slow,
        ),
        pytest.param("few_shards", {}, [], 1, "pass", {"idle_workers"}, marks=slow),
        pytest.param("buffered", {}, [], 1, "pass", {"poor_shuffle"}, marks=slow),
        pytest.param("million_dicts", {}, [], 1, "pass", {"memory_growth"}, marks=slow),
        ("Resumable", {"fault": "epoch"}, [], 1, "fail", {"resume_mismatch"}),
        ("Resumable", {"fault": "boundary"}, [], 1, "fail", {"resume_mismatch"}),
        ("Resumable", {"fault": "twice"}, [BY_ID], 1, "fail", {"resume_mismatch"}),
        ("swapping", {}, [], 1, "fail", {"duplicated", "missing"}),
        ("swapping", {"noisy": True}, [], 1, "fail", {"duplicated", "missing"}),
    ],
)
def test_a_fault_and_its_twin(name, args, options, ranks, verdict, expected):
    faulty = audit(*custom(name, *options, **args), ranks=ranks)
    assert (faulty.audit.verdict, kinds(faulty)) == (verdict, expected), faulty.audit
    assert all(finding.count and finding.ranks and finding.fix for finding in faulty.audit.findings)
    twin = audit(*custom(name, *options, fixed=True, **args), ranks=ranks)
    assert (twin.audit.verdict, twin.audit.findings) == ("pass", []), twin.notes


def test_a_finding_gives_counts_examples_and_workers():
    report = audit(*custom("replayed", BY_ID))
    (finding,) = report.audit.findings
    assert (finding.count, finding.examples[0], finding.workers) == (30, "id 0", [0, 1, 2, 3])
    assert (report.audit.expected, report.audit.delivered) == (10, 40)
    assert "get_worker_info" in finding.message
    assert any("sharding was not tested" in warning for warning in report.notes.warnings)


def test_set_epoch_is_called_only_when_asked():
    assert kinds(audit(*custom("distributed"), ranks=2)) == {"same_order_every_epoch"}
    assert kinds(audit(*custom("distributed", SET_EPOCH), ranks=2)) == set()


@pytest.mark.parametrize(
    ("target", "ranks", "expected"),
    [
        (custom("distributed", SET_EPOCH, size=22, drop_last=True), 2, {"missing": 6}),
        (custom("Prefetcher", SET_EPOCH), 2, {"duplicated": 1}),
    ],
    ids=["drop_last", "padding inside a wrapper"],
)
def test_what_a_design_explains_fails_only_a_strict_audit(target, ranks, expected):
    report = audit(*target, ranks=ranks).audit
    counts = {finding.kind: finding.count for finding in report.findings}
    assert (report.verdict, counts) == ("pass", expected)
    assert audit(*target, "audit.strict=true", ranks=ranks).audit.verdict == "fail"


def test_sampling_with_replacement_is_a_warning():
    report = audit(*custom("weighted"))
    assert (report.audit.verdict, kinds(report)) == ("pass", {"duplicated", "missing"})


@pytest.mark.parametrize("name", ["twins", "noisy_stream"])
def test_where_content_cannot_decide_nothing_is_guessed(name):
    report = audit(*custom(name))
    assert (report.audit.verdict, kinds(report)) == ("unchecked", set())
    assert any("data.id_key" in warning for warning in report.notes.warnings)


@pytest.mark.slow
@pytest.mark.parametrize(("fixed", "verdict"), [(False, "fail"), (True, "partial")])
def test_an_endless_loader_ends_with_the_budget(fixed, verdict):
    assert audit(*custom("endless", "audit.budget_s=3", fixed=fixed)).audit.verdict == verdict


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("uneven", {"uneven_steps"}),
        ("distributed", set()),
    ],
)
def test_a_simulation_of_many_ranks(name, expected):
    options = [SET_EPOCH] if name == "distributed" else []
    report = audit(*custom(name, "audit.simulate_ranks=4", *options))
    assert kinds(report) == expected
    assert report.notes.details["simulation"]["ranks"] == 4
    assert any("simulation" in warning for warning in report.notes.warnings)


@pytest.mark.parametrize("noisy", [False, True])
def test_a_swap_names_the_exception_that_was_caught(noisy):
    repeated, missing = audit(*custom("swapping", noisy=noisy)).audit.findings
    for finding in (repeated, missing):
        assert re.search(r"catches OSError at user_loaders.py:\d+, for index 7\.", finding.fix)
