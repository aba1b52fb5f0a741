"""A sweep over a user's ready loader varies only what reaches that loader, and is named by it."""

import pytest

from harness.cli.job import require_swept_keys_apply
from harness.config.compose import compose_node
from harness.report.comparison import compare
from harness.results.reading import read_results
from harness.system.errors import InputError
from tests.support.command import run
from tests.support.results import write_job


@pytest.mark.parametrize(
    ("label", "others", "remedy"),
    [
        ("backend.workers=2", [], "data.rebuild=true"),
        ("seed=1 backend.prefetch=2", [], "data.rebuild=true"),
        ("batch_size=2", ["data.rebuild=true"], "argument of your own"),
        ("sampler=sequential", [], "argument of your own"),
        ("backend.workers=2", ["data.rebuild=true"], None),
        ("batch_size=2", ["+data.args.size=${batch_size}"], None),
        ("+data.args.batch_size=2", [], None),
    ],
)
def test_only_keys_that_reach_the_loader_may_be_swept(label, others, remedy):
    composed = compose_node(["data=custom", *label.split(), *others])
    if remedy:
        with pytest.raises(InputError, match=remedy):
            require_swept_keys_apply(composed, label)
    else:
        assert require_swept_keys_apply(composed, label) is None


def test_a_scripts_sweep_is_refused_before_it_runs(tmp_path):
    command = run(tmp_path, "-m", "backend.workers=0,2", "--", "touch", "ran", expect=2)
    assert "data.rebuild=true" in command.output and not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_targets_sweep_is_refused_and_has_no_winner(tmp_path):
    (tmp_path / "a.py").write_text("import torch\nloader = torch.utils.data.DataLoader(range(8))")
    sweep = "-m", "data=custom", "data.target=a.py:loader", "backend.workers=0,2"
    command = run(tmp_path, *sweep, "measure.epochs=1", expect=2)
    assert ["data.rebuild=true" in each["error"] for each in command.results] == [True, True]
    assert "none wins" in command.output and "add repeats" not in command.output


@pytest.mark.parametrize("key", ["workers", "threads"])
def test_jobs_are_named_by_the_swept_key_and_not_by_what_follows_from_it(tmp_path, key):
    for count in (1, 2):
        changes = {
            "config__data__rebuild": True,
            f"config__backend__{key}": count,
            "details__as_is": True,
            "details__persistent": count == 2,
            "details__batch_size": count,
            "details__sweep": {"name": "a/b", "label": f"backend.{key}={count}"},
        }
        workers = count if key == "workers" else 1
        write_job(tmp_path / str(count), [100 * count] * 3, workers=workers, **changes)
    labels = [each.label for each in compare(*read_results([tmp_path])).runs]
    assert labels == [f"backend.{key}=2", f"backend.{key}=1"]
