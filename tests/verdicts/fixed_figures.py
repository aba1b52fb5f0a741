"""Trials with fixed figures, for testing decisions without timing anything."""

from harness.results.result import Audit, RankFigures, Timeline, Trial


def fixed_trial(rate=200, ms=None, cores=2, cores_used=1, ranks=({},), utilization=None, **fields):
    """Return a trial of one second, in which each rank delivers `rate` samples.

    `ms` gives a sample's time by the name of its counter, such as "decode", "blocked" or
    "main_collate". `ranks` gives changes to each rank's figures, and `fields` to the trial's.
    """
    samples = rate * len(ranks)
    amounts = {f"{name}_ns": round(each * samples * 1e6) for name, each in (ms or {}).items()}
    in_workers = [
        ns for name, ns in amounts.items() if not name.startswith(("main_", "step_", "handover_"))
    ]
    if in_workers:
        amounts["busy_ns"] = sum(in_workers)
    amounts["idle_ns"] = amounts.get("blocked_ns", 0)
    amounts["samples_read"] = samples
    usual_rank = {
        "device": "cpu",
        "cores": cores,
        "init_s": 0.1,
        "first_batch_s": 0.1,
        "samples": rate,
        "seconds": 1,
        "wait_s": 1 - (utilization or 0),
        "step_s": utilization or 0,
        "meet_s": 0,
        "cpu_s": cores_used,
    }
    usual_trial = {
        "repeat": 0,
        "samples": samples,
        "seconds": 1,
        "samples_per_s": samples,
        "steps": 50,
        "warmup_steps": 5,
        "queue_depth": 4,
        "epochs": 0,
        "turnover_s": None,
        "wait_p50_ms": 20,
        "wait_p99_ms": 20,
        "utilization": utilization,
        "amounts": amounts,
        "audit": Audit(verdict="partial"),
        "timeline": Timeline(),
        "ranks": [
            RankFigures(rank=rank, **{"host": f"node{rank}"} | usual_rank | changes)
            for rank, changes in enumerate(ranks)
        ],
    }
    return Trial(**usual_trial | fields)
