from harness.config.compose import compose
from tests.support.command import run
from tests.support.ranks import LOADERS, custom

SLOW = LOADERS.with_name("slow_loaders.py")
QUICK = "task=tune", "tune.seconds=0.2", "audit.budget_s=1"


def test_tuning_survives_a_crash_and_confirms_its_winner(tmp_path):
    target = custom(f"{SLOW}:loader", wait_s=0.03, workers=0, most_workers=2)
    command = run(tmp_path, *target, *QUICK)
    details = command.result["details"]
    tune, best = details["tune"], details["best"]
    assert (best["backend.workers"], tune["gain"], tune["rounds"]) == (2, True, 3)
    assert any("worker died" in own["outcome"] for own in tune["trials"])
    assert "DataLoader(..., num_workers=2" in command.output
    assert compose([*target, *tune["overrides"].split()]).data.rebuild
    assert len(list(command.folder.glob("trials/*/result.json"))) == len(tune["trials"])
    assert "backend.workers" in (command.folder / "report.html").read_text("utf-8")


def test_a_stream_that_repeats_itself_gains_nothing(tmp_path):
    command = run(
        tmp_path, *custom(f"{SLOW}:repeating", "data.id_key=id"), *QUICK, "tune.budget_s=200"
    )
    details = command.result["details"]
    assert details["best"]["backend.workers"] <= 1
    assert any(own["outcome"].startswith("duplicated") for own in details["tune"]["trials"])
