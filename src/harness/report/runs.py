"""One run in a comparison: the settings that it used, its label and its verdict."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, Literal

from harness.report.formatting import setting_text
from harness.results.ratios import Ratio
from harness.results.result import Interval, Result
from harness.results.settings import is_loader_setting, keys_of, launched_ranks, measured_settings
from harness.system.errors import EXIT_INTERRUPTED

_LABELLED_SETTINGS = 4
_CODE_KEYS = ("data.target", "data.command")  # a label shows only their values
_PATH_KEYS = ("data.target", "data.path", "data.collate", "sampler.target", "measure.step")


@dataclass(eq=False)
class Run:
    """One result, and how it stands against the best run of the same work."""

    folder: Path  # or its file, if that has another name than result.json
    name: str  # that path, below the one that all runs share
    result: Result
    settings: dict[str, Any]
    sweep: Path | None = None  # the folder of the sweep that it is a job of
    label: str = ""  # what sets it apart in its group
    place: int | None = None  # None if it is not ranked
    ratio: Ratio | None = None  # its rate over the best's
    verdict_in_sweep: str | None = None  # against the fastest job of its own sweep
    advice: str | None = None  # replaces its diagnosis's, which its sweep has already tried
    payback_epochs: float | None = None  # after which its copy has saved the time to build it

    @property
    def rate(self) -> Interval:
        return self.result.metrics.samples_per_s

    @property
    def wait_share(self) -> float | None:
        """The share of a watched job's loop that went to waiting for data."""
        utilization = self.result.metrics.utilization
        return 1 - utilization if self.result.details.watch and utilization is not None else None

    @property
    def failed_audit(self) -> bool:
        return self.result.audit.verdict == "fail"

    @property
    def verdict(self) -> Literal["best", "slower", "same", "undecided"] | None:
        """How it compares with the best run, or None if it is not ranked."""
        if self.ratio is None:
            return None
        if self.place == 1:
            return "best"
        verdict = self.ratio.verdict
        return "undecided" if verdict == "faster" else verdict  # none is faster than the best

    @property
    def why_not_ranked(self) -> str | None:
        """The reason why it has no verdict, or None if it is ranked."""
        if self.result.status != "ok":
            sweep = self.result.details.sweep
            was_stopped = sweep and sweep.unfinished and self.result.exit_code == EXIT_INTERRUPTED
            return "unfinished" if was_stopped else self.result.status
        if self.place is not None:
            return None
        if self.failed_audit:
            return "failed its audit"
        return "watched" if self.result.details.watch and self.rate.mean else "not timed"


def used_settings(result: Result) -> dict[str, Any]:
    """Return the settings that a run was measured with, which its config may not show."""
    details, settings = result.details, measured_settings(result.config)
    if details.as_is:  # a user's loader has no use for the sampler, and keeps its own settings
        threads = settings.get("backend.threads") if settings.get("data.rebuild") else None
        settings = {key: value for key, value in settings.items() if not is_loader_setting(key)}
        shown = {
            "batch_size": details.batch_size,
            "backend.workers": details.workers,  # before those that change with it
            "backend.threads": threads,
            "backend.prefetch": details.prefetch,
            "backend.persistent": details.persistent,
            "backend.pin_memory": details.pin_memory,
            "backend.in_order": details.in_order,
        }
        settings |= {key: value for key, value in shown.items() if value is not None}
    if details.workers is not None:
        settings["backend.workers"] = details.workers
    if details.best:  # a tuning run's figures were measured with these
        settings |= details.best
    if ranks := launched_ranks(result):
        settings["ranks"] = ranks
    return settings


def differing(settings: Sequence[dict[str, Any]]) -> list[str]:
    """Return the keys that have several values.

    `backend.device` is left out, because it only repeats the backend's name.
    """
    values: dict[str, set[str]] = {}
    for run_settings in settings:
        for key, value in run_settings.items():
            values.setdefault(key, set()).add(repr(value))
    for key in (key for key in values if key.startswith("data.args.")):
        # Without the argument, the same function of the user's runs with its default.
        targets = {each.get("data.target") for each in settings if key in each}
        if any(key not in each and each.get("data.target") in targets for each in settings):
            values[key].add("")
    return [key for key, seen in values.items() if len(seen) > 1 and key != "backend.device"]


def is_workers_key(key: str) -> bool:
    """Say whether a setting is the number of workers, or one that often changes with it."""
    return any(word in key for word in ("workers", "prefetch", "persistent"))


def pairs(run: Run, keys: Sequence[str]) -> str:
    """Write these settings of a run as overrides."""
    return " ".join(
        f"{key}={setting_text(run.settings[key])}" for key in keys if key in run.settings
    )


def label_runs(runs: Sequence[Run]) -> None:
    """Label each run by the fewest settings that tell it from the others."""
    keys = _telling_keys(runs)
    shown: list[dict[str, str]] = [{} for _ in runs]
    for key in keys:
        texts = {n: setting_text(r.settings[key]) for n, r in enumerate(runs) if key in r.settings}
        short = _shortened(set(texts.values())) if key in _PATH_KEYS else {}
        for number, text in texts.items():
            if key not in (*_PATH_KEYS, *_CODE_KEYS) or runs[number].settings[key] is not None:
                shown[number][key] = short.get(text, text)
    labels = [
        " ".join(text if key in _CODE_KEYS else f"{key}={text}" for key, text in texts.items())
        or _what_ran(run)
        for run, texts in zip(runs, shown, strict=True)
    ]
    uses = Counter(labels)
    for run, label in zip(runs, labels, strict=True):
        run.label = label if label and uses[label] == 1 else f"{label} (run {run.name})".strip()


def _telling_keys(runs: Sequence[Run]) -> list[str]:
    """Return the differing keys, without those that only follow from swept or other keys."""
    keys: list[str] = []
    kinds = 1
    first = ("data", *_CODE_KEYS, "backend")
    labels = (run.result.details.sweep.label for run in runs if run.result.details.sweep)
    swept = keys_of(word for label in labels for word in label.split())
    candidates = differing([run.settings for run in runs])
    for key in sorted(candidates, key=lambda key: (key not in first, key not in swept)):
        with_key = len({pairs(run, [*keys, key]) for run in runs})
        if with_key > kinds and len(keys) < _LABELLED_SETTINGS:
            keys.append(key)
            kinds = with_key
    return keys


def _shortened(paths: set[str]) -> dict[str, str]:
    """Cut paths down to their last parts, keeping as many as it takes to tell them apart."""
    for parts in (1, 2, 3):
        short = {path: str(PurePath(*PurePath(path).parts[-parts:])) for path in paths}
        if len(set(short.values())) == len(paths):
            return short
    return {}


def _what_ran(run: Run) -> str:
    if command := run.settings.get("data.command"):
        return str(command)
    target = run.settings.get("data.target")
    return PurePath(str(target)).name if target else pairs(run, ["backend"])
