"""Makes a watched job's result and trace from the files that its processes wrote."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from harness.evidence.fields import attention_masks, field_details
from harness.evidence.profile import Profile, read_profile
from harness.evidence.timing import LoaderSettings
from harness.loading.plan import Ids
from harness.results.details import SlowSample, WatchDetails, WatchedLoader
from harness.results.result import RankFigures, Result
from harness.storage.atomic import replacing
from harness.system.notes import Notes
from harness.tasks.sample_sheet import write_sample_sheet
from harness.tasks.watch.checks import LoaderAudit, audit_loaders
from harness.tasks.watch.files import (
    SLOW_SAMPLES,
    TRACE_COLUMNS,
    JobLoader,
    ProcessFigures,
    present_ranks,
    read_integers,
    trace_path,
)
from harness.tasks.watch.jobs import WatchedJob, jobs_of, precedence
from harness.tasks.watch.loops import as_timed, seconds_after, timing_of
from harness.verdicts.speed import conclude
from harness.verdicts.watched_loop import WatchedLoop, judge_loop

TRACE_FILE = "trace.json"
_MOST_TRACED = 100_000  # batches, of all ranks together
_ROWS_PER_LOADER = 1000
_BLAMELESS_SHARE = 0.05  # of a shared loop; a loader that costs less is not its limit


def add_figures(
    result: Result, processes: list[ProcessFigures], folder: Path, output: Path | None = None
) -> dict[str, Profile]:
    """Give the result the main loader's figures, list all loaders, and return their profiles.

    If an `output` folder is given, samples.png is written there.
    """
    result.add(Notes(warnings=[warning for each in processes for warning in each.warnings]))
    if not (jobs := jobs_of(list(map(as_timed, processes)))):
        return {}
    began = min(process.attached_at for process in processes)
    results, summaries, precedences, profiles = [], [], [], []
    thumbnails = {}
    profile_of = partial(read_profile, began=began)
    for job in jobs:
        for number, audited in audit_loaders(job, folder).items():
            ranks = job.loaders[number]
            if ranks is job.main and not audited.saw_all_readers:
                result.add(Notes(warnings=_unseen_ranks(job, folder)))
            timings = [timing_of(rank, audited.counted_ranks) for rank in ranks]
            loop = judge_loop(timings, audited.audit, began)
            results.append(_loader_result(ranks, audited, loop, profile_of))
            profiles.append(profile_of(loop.trial.ranks if loop.trial else []))
            in_command = {"number": number, "job": job.number, "restarts": job.restarts}
            summaries.append(_summary_of(ranks, results[-1], loop).model_copy(update=in_command))
            _add_sharing(summaries[-1], results[-1], job)
            precedences.append(precedence(ranks))
            thumbnails[f"loader {number} ({summaries[-1].dataset})"] = audited.thumbnails
    chosen = precedences.index(max(precedences))
    main_summary, main = summaries[chosen], results[chosen]
    result.env["world_size"] = jobs[main_summary.job].world_size
    if len(jobs) > 1:
        result.warnings.append(
            f"The command ran {len(jobs)} jobs or restarts, and each was measured by itself. The "
            f"main figures are those of loader {main_summary.number}, in job {main_summary.job}."
        )

    result.metrics, result.trials = main.metrics, main.trials
    result.audit = main.audit.model_copy(deep=True)
    result.add(Notes(main.details.model_dump(), main.warnings))
    for summary, other in zip(summaries, results, strict=True):
        for finding in other.audit.findings if other is not main else ():
            if f" of loader {summary.number} " not in finding.message:
                finding.message = f"In loader {summary.number}: {finding.message}"
            result.audit.findings.append(finding)
        if other.audit.verdict == "fail":
            result.audit.verdict = "fail"
    result.details.watch = WatchDetails(main=main_summary.number, loaders=summaries)
    if output and (sheet := write_sample_sheet(thumbnails, output)):
        result.details.sample_sheet = sheet
    main_first = sorted(
        zip(summaries, profiles, strict=True), key=lambda p: p[0] is not main_summary
    )
    return {f"loader {each.number}: {each.dataset}": profile for each, profile in main_first}


def _add_sharing(summary: WatchedLoader, result: Result, job: WatchedJob) -> None:
    """Name the other loaders that feed this one's loop, and don't blame it for their waits."""
    numbers = {
        (process.name, str(loader.number)): number
        for number, ranks in job.loaders.items()
        for process, loader in ranks
    }
    ranks, waits_s = job.loaders[summary.number], defaultdict[int, float](float)
    for process, loader in ranks:
        for key, wait_s in loader.shared_waits_s.items():
            if (number := numbers.get((process.name, key))) is not None:
                waits_s[number] += wait_s
    summary.shares_loop_with = sorted(waits_s)
    all_s = sum(loader.tally.wait_s for _, loader in ranks)
    if not (waits_s and all_s and summary.wait_share):
        return
    summary.own_wait_share = own = summary.wait_share * max(0, 1 - sum(waits_s.values()) / all_s)
    if summary.diagnosis and summary.bottleneck != "none" and own < _BLAMELESS_SHARE:
        slowest = max(waits_s, key=waits_s.__getitem__)
        if waits_s[slowest] > all_s - sum(waits_s.values()):
            words = {
                "evidence": f"the loop waits mostly for loader {slowest}, and little for this one",
                "advice": f"Speed up loader {slowest}.",
                "more_workers": False,
            }
            summary.bottleneck = result.details.bottleneck = "none"
            summary.diagnosis = summary.diagnosis.model_copy(update=words)
            result.details.diagnosis = summary.diagnosis
            summary.causes = result.details.causes = []


def _unseen_ranks(job: WatchedJob, folder: Path) -> list[str]:
    """Return a warning if some of a job's ranks may be unable to reach the folder."""
    seen = present_ranks(folder, job.world_size) | {process.rank for process in job.processes}
    if len(seen) >= job.world_size:
        return []
    return [
        f"Only {len(job.processes)} of {job.world_size} ranks were seen to iterate a loader. If "
        "the others did, set hydra.run.dir to a folder that all nodes share."
    ]


def _loader_result(
    ranks: JobLoader,
    audited: LoaderAudit,
    loop: WatchedLoop,
    profile_of: Callable[[Sequence[RankFigures]], Profile],
) -> Result:
    """Return the result that a job with only this loader would have."""
    process, first = ranks[0]
    result = Result(audit=audited.audit)
    details = {"loader": first.loader, "as_is": True, "samples": first.traits["size"]}
    device = details["device"] = "cuda" if process.has_gpu else "cpu"
    if any(loader.is_count_guessed for _, loader in ranks):
        details["counted_by"] = "the batch's first axis"
    result.add(Notes(first.settings | details | {"slow_samples": _slow_samples(ranks)}))
    result.details.fields = field_details(audited.fields)

    if loop.trial is None:
        result.metrics.first_batch_s = first.tally.first_batch_s
        peaks = [process.peak_memory_bytes or 0 for process, _ in ranks]
        result.metrics.peak_pss_mb = sum(peaks) / 1e6 or None
        return result
    settings = LoaderSettings(
        workers=first.settings["workers"],
        persistent=bool(first.settings["persistent"]),
        pin_memory=bool(first.settings["pin_memory"]),
        in_order=first.settings.get("in_order"),
        is_stream=first.traits["is_stream"],
        device=device,
        runs_user_code=True,
        as_is=True,
        is_watched=True,
    )
    result.trials = [loop.trial]
    # A short job may end before any stack is sampled.
    result.add(Notes({"profile": [], "lines": [], "transforms": []}))
    slow_samples = result.details.slow_samples or []
    conclude(result.trials, settings, profile_of, loop.stalls, slow_samples).add_to(result)
    if (masks := attention_masks(audited.fields)) and (rate := result.metrics.samples_per_s.mean):
        result.metrics.tokens_per_s = rate * sum(each.tokens / each.samples for each in masks)
        positions = sum(each.positions for each in masks)
        result.metrics.padding_share = 1 - sum(each.tokens for each in masks) / positions
    return result


def _summary_of(ranks: JobLoader, result: Result, loop: WatchedLoop) -> WatchedLoader:
    """Return a loader's entry in `details.watch`, from its `_loader_result`."""
    first, details, utilization = ranks[0].loader, result.details, result.metrics.utilization
    return WatchedLoader(
        number=first.number,
        dataset=first.dataset,
        place=first.place,
        is_evaluation=first.is_evaluation,
        was_passed_over=first.was_passed_over,
        ranks=len(ranks),
        batches=max(loader.batches for _, loader in ranks),
        epochs=first.epochs,
        workers=details.workers,
        seconds=loop.trial.seconds if loop.trial else 0,
        samples_per_s=result.metrics.samples_per_s.mean,
        counted_by=details.counted_by,
        wait_share=None if utilization is None else 1 - utilization,
        not_known=loop.not_known,
        host_wait_share=loop.host_wait_share,
        step_ms=loop.step_s and 1000 * loop.step_s / first.batches_per_step,
        warmup_s=loop.pauses.warmup_s,
        long_steps=loop.pauses.long_steps,
        long_steps_s=loop.pauses.long_steps_s,
        after_s=min(map(seconds_after, ranks)),
        stalls=loop.stalls,
        bottleneck=details.bottleneck,
        diagnosis=details.diagnosis,
        profile=details.profile or [],
        lines=details.lines or [],
        transforms=details.transforms or [],
        causes=details.causes or [],
        fields=details.fields or [],
        slow_samples=details.slow_samples or [],
        straggler=details.straggler,
        verdict=result.audit.verdict,
    )


def _slow_samples(ranks: JobLoader) -> list[SlowSample]:
    slowest_first = sorted(
        (-ms, int(index), process.rank)
        for process, loader in ranks
        for index, ms in loader.slow_samples.items()
    )
    by_index: dict[int, SlowSample] = {}
    for negative_ms, index, rank in slowest_first:
        by_index.setdefault(index, SlowSample(index=index, ms=-negative_ms, rank=rank))
    return list(by_index.values())[:SLOW_SAMPLES]


def write_trace(processes: Sequence[ProcessFigures], folder: Path, path: Path) -> None:
    """Write a row for each rank's waits and steps, and one for each of its workers.

    The format is Trace Event JSON, which Perfetto opens.
    """
    tables = []
    for process in processes:
        values = read_integers(trace_path(folder, process.name))
        rows = min(len(values) // TRACE_COLUMNS, _MOST_TRACED // len(processes))
        tables.append(values[: rows * TRACE_COLUMNS].reshape(rows, TRACE_COLUMNS))
    times = [table[:, 2:][table[:, 2:] > 0] for table in tables if len(table)]
    origin_ns = int(min((each.min() for each in times), default=0))
    events = [
        event
        for number, (process, table) in enumerate(zip(processes, tables, strict=True), 1)
        for event in _events(number, process, table, origin_ns)
    ]
    with replacing(path) as draft:
        draft.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))


def _events(
    pid: int, process: ProcessFigures, table: Ids, origin_ns: int
) -> Iterator[dict[str, Any]]:
    def name_of(kind: str, tid: int, name: str) -> dict[str, Any]:
        return {"ph": "M", "name": f"{kind}_name", "pid": pid, "tid": tid, "args": {"name": name}}

    def span(name: str, tid: int, began: int, ended: int) -> dict[str, Any]:
        times = {"ts": (began - origin_ns) / 1000, "dur": max(0, ended - began) / 1000}
        return {"ph": "X", "name": name, "pid": pid, "tid": tid, **times}

    yield name_of("process", 0, f"rank {process.rank} on {process.host}")
    rows: dict[int, str] = {}
    last_loader = last_arrival = None
    for loader, worker, asked, arrived, began, finished in table.tolist():
        # Thread ids must differ between processes too.
        main_row = (pid * 100 + loader) * _ROWS_PER_LOADER
        rows[main_row] = f"rank {process.rank}, loader {loader}"
        if loader == last_loader and last_arrival:
            yield span("step", main_row, last_arrival, asked)
        yield span("wait for a batch", main_row, asked, arrived)
        last_loader, last_arrival = loader, arrived
        if worker >= 0:
            rows[main_row + 1 + worker] = f"loader {loader}, worker {worker}"
            yield span("make a batch", main_row + 1 + worker, began, finished)
    for tid, name in rows.items():
        yield name_of("thread", tid, name)
