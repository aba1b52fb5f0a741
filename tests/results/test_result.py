import json
from pathlib import Path

import pytest

from harness.results.reading import read_result
from harness.results.result import Result
from harness.results.statistics import mean_interval
from harness.system.errors import InputError
from tests.support.results import write_result


def test_the_interval_is_students_on_the_logarithms_and_never_reaches_zero():
    rate = mean_interval([9, 10, 11])
    assert (rate.low, rate.mean, rate.high) == pytest.approx((7.793, 10, 12.832), abs=1e-3)
    assert mean_interval([38, 95]).low > 0


def test_one_repeat_has_no_interval():
    assert mean_interval([9]).model_dump() == {"mean": 9, "low": None, "high": None}


def contains(now, then):
    if isinstance(then, dict):
        return all(contains(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(contains, now, then))
    return now == then


def test_a_schema_1_result_opens_whole():
    stored = json.loads((Path(__file__).parents[1] / "formats/result-v1.json").read_text())
    assert contains(Result.model_validate(stored).model_dump(by_alias=True), stored)


@pytest.mark.parametrize("rate", [-5, 1e-320, 1e308])
def test_an_impossible_rate_is_named(tmp_path, rate):
    with pytest.raises(InputError, match=r"samples_per_s\.mean: .* not a possible rate"):
        read_result(write_result(tmp_path, metrics__samples_per_s__mean=rate))
