"""`audit.against` says whether two versions of a user's loader deliver the same samples."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from harness.loading.record import BatchRecord
from harness.tasks.audit import other_loader
from tests.support.command import run
from tests.support.ranks import LOADERS, audit, custom

FILE = LOADERS.with_name("hidden_loaders.py")


def versions(first, second, *overrides):
    return custom(f"{FILE}:{first}", f"audit.against={FILE}:{second}", *overrides)


@pytest.mark.parametrize(
    ("first", "second", "pairs"),
    [("v1", "faster", 64), ("v1", "as_dataset", 64), ("padded", "padded_in_eights", 40)],
)
def test_order_workers_batch_size_and_augmentation_make_no_difference(first, second, pairs):
    report = audit(*versions(first, second))
    assert (report.audit.verdict, report.audit.findings) == ("pass", [])
    assert report.notes.details["against_loader"]["samples"] == pairs


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ("v1", "wrong_pictures", "`0` differs in 64 of 64, by up to 0.5 (at index"),
        ("v1", "shorter", "v1 delivers 4 that the other does not, such as index"),
        ("shorter", "v1", "v1 delivers 4 that the other does not, such as index"),
        ("stream_v1", "stream_v2", "`label` differs in 18 of 18, by up to 2 (at sample 0, it is 0"),
    ],
)
def test_a_difference_is_named_with_an_example_and_its_size(first, second, words):
    (finding,) = audit(*versions(first, second)).audit.findings
    assert (finding.kind, finding.severity) == ("samples_differ", "failure")
    assert words in finding.message and finding.examples


def test_a_field_that_no_seed_fixes_is_not_held_against_a_loader():
    report = audit(*versions("unseeded", "unseeded", "data.id_key=id"))
    assert (report.audit.verdict, report.audit.findings) == ("unchecked", [])
    assert any("not compared: x." in warning for warning in report.notes.warnings)


@pytest.mark.slow
def test_wrong_labels_through_the_command(tmp_path):
    command = run(tmp_path, "task=audit", *versions("v1", "wrong_labels"), expect=3)
    assert command.result["details"]["against_loader"]["fields"] == ["1"]
    assert "other samples, from 64 pairs matched by index" in command.output


def test_samples_that_find_no_room_are_still_compared_by_their_hashes(monkeypatch):
    monkeypatch.setattr(other_loader, "_MOST_WAITING_BYTES", 0)
    matcher = other_loader.SampleMatcher()
    for side, labels in enumerate(([5, 6], [5, 7])):
        matcher.add(side, BatchRecord({"label": np.array(labels)}, 2, indices=[0, 1]))
    (field,) = matcher.finish(("a", "b"), ended=True).fields.values()
    assert (field.samples, field.example) == (1, "at index 1, its content differs")


def _long(changed):
    values = np.arange(2000.0)
    values[1000] += changed
    return values


@pytest.mark.parametrize(
    "make",
    [
        lambda values: [pd.Series(values)] * 2,
        lambda values: [pd.Series(values.astype(str).astype(object))] * 2,
        lambda values: [pd.DataFrame({"a": values})] * 2,
        lambda values: pd.DataFrame([values, values]),
        lambda values: [sparse.coo_matrix(values)] * 2,
        lambda values: sparse.csr_array([values, values]),
    ],
    ids=["series", "series of text", "tables", "one table", "sparse rows", "one sparse matrix"],
)
@pytest.mark.parametrize("changed", [0, 1])
def test_tables_and_sparse_matrices_are_compared_whole(make, changed):
    matcher = other_loader.SampleMatcher()
    for side in (0, 1):
        matcher.add(side, BatchRecord({"x": make(_long(side * changed))}, 2, indices=[0, 1]))
    found = matcher.finish(("a", "b"), ended=True)
    assert (found.compared, bool(found.fields), found.uncompared) == (2, bool(changed), [])


def test_an_object_that_shows_nothing_is_reported_as_not_compared():
    matcher = other_loader.SampleMatcher()
    for side in (0, 1):
        matcher.add(side, BatchRecord({"x": [object(), object()]}, 2, indices=[0, 1]))
    found = matcher.finish(("a", "b"), ended=True)
    assert (found.fields, found.uncompared) == ({}, ["x"])
