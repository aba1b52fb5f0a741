"""Typed details give back the JSON that they were read from."""

import json
import pickle

import pytest
from pydantic import ValidationError

from harness.results.details import BackendComparison, Details, SweepJob
from harness.results.reading import read_result
from harness.results.result import Result
from harness.system.errors import InputError
from harness.system.notes import Notes
from tests.support.results import SAMPLE, write_result

STORED = sorted(SAMPLE.parent.rglob("result*.json"))


def written_details(result, folder):
    result.write(folder)
    return json.loads((folder / "result.json").read_text("utf-8"))["details"]


def as_text(details):
    """Return the details as JSON, where 1, 1.0 and true differ."""
    return json.dumps(details, sort_keys=True)


@pytest.mark.parametrize("path", STORED, ids=lambda path: str(path.relative_to(SAMPLE.parent)))
def test_stored_details_are_written_back_unchanged(path, tmp_path):
    stored = json.loads(path.read_text("utf-8"))["details"]
    result = Result.model_validate({"details": stored})
    assert as_text(written_details(result, tmp_path)) == as_text(stored)


@pytest.mark.parametrize(("speedup", "reason"), [(1.8, "faster"), (1, "cheaper")])
def test_a_gain_that_was_stored_without_its_reason_gets_one(tmp_path, speedup, reason):
    stored = json.loads((SAMPLE.parent / "results-v1/tune/result.json").read_text("utf-8"))
    tune = stored["details"]["tune"] | {"gain": True, "speedup": speedup, "reason": None}
    assert read_result(write_result(tmp_path, details__tune=tune)).details.tune.reason == reason


def test_a_stored_null_for_long_rows_means_the_value_of_on_error(tmp_path):
    data = {"name": "zoe_mix", "on_error": "skip", "too_long": None}
    result = read_result(write_result(tmp_path, config__data=data))
    assert result.config["data"]["too_long"] == "skip"


def test_nulls_ints_odd_names_and_unknown_keys_survive(tmp_path):
    details = {
        "limit": None,
        "index_s": 1,
        "persistent": 4,  # as in persistent_workers=num_workers
        "pin_memory": True,
        "skipped_files": {"caf\udce9.png": "caf\udce9.png is empty"},
        "against": {"backend": "dali_cpu", "steps": 1, "greatest_pixel_gap": float("nan")},
        "wandb": {"mode": "disabled", "newer": None},
        "sources": {"chat": {"asked": 2, "delivered": 1}, "secrets": "<redacted>"},
        "newer": {"a": [1]},
    }
    result = Result()
    result.add(Notes(details))
    assert as_text(written_details(result, tmp_path)) == as_text(details)
    assert as_text(read_result(tmp_path / "result.json").details.model_dump()) == as_text(details)


def test_assignments_and_sections_in_notes_reach_the_json(tmp_path):
    result = Result()
    against = BackendComparison(backend="dali_cpu", steps=2, greatest_pixel_gap=None)
    result.add(Notes({"against": against, "workers": 1}))
    result.details.sweep = SweepJob(name="a/b", label="seed=1")
    result.details.against.contact_sheet = "sheet.png"
    result.details.samples = None
    result.add(Notes({"workers": 2}))
    expected = {
        "against": {
            "backend": "dali_cpu",
            "steps": 2,
            "greatest_pixel_gap": None,
            "contact_sheet": "sheet.png",
        },
        "sweep": {"name": "a/b", "label": "seed=1"},
        "samples": None,
        "workers": 2,
    }
    for copy in (result, result.model_copy(deep=True), pickle.loads(pickle.dumps(result))):
        assert written_details(copy, tmp_path) == expected


def test_a_wrongly_typed_detail_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"is damaged: details\.straggler"):
        read_result(write_result(tmp_path, details__straggler=3))
    with pytest.raises(ValidationError):
        Result().add(Notes({"workers": "many"}))
    with pytest.raises(ValidationError):
        Details().workers = "many"
