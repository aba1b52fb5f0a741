"""Numbers, lists, titles and commands, written as people read them."""

import math
import re
import shlex
from typing import Any

from harness.results.details import LayoutDetails
from harness.results.result import RESULT_FILE, Interval, Result
from harness.results.settings import flatten, launched_ranks

_MOST_LISTED = 10
_MACHINE_KEYS = ("host", "cpu", "usable_cores", "memory_mb", "gpus", "platform")
_UNTYPABLE = re.compile("[\x01-\x09\x0b-\x1f\x7f-\x9f\udc80-\udcff]+")
_FRAMES = re.compile(
    r'^(?:Traceback \(.*\n)?(?: +File ".*\n(?: {3,}.*\n| +\[Prev.*\n)*)+', re.MULTILINE
)
_SIZES = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3))
_DURATIONS = (("h", 3600), ("min", 60), ("s", 1))
# A plain absolute path needs no quotes, and the command line puts them back for these keys.
_NEEDLESS_QUOTES = re.compile(
    r"^([\w.]+=(?='/[A-Za-z0-9_./-]*'$)|(?:data\.(?:path|target|exclude)|measure\.step|baseline)=)"
    r"""'([^'",\\\[]+)'$"""
)


def figure(value: float) -> str:
    """Write a number with three significant digits, or two if it is small, and no exponent."""
    if value >= 99.95:
        decimals = 0
    elif value >= 9.995:
        decimals = 1
    elif 0 < value < 0.0995:
        decimals = min(1 - math.floor(math.log10(value)), 6)
    else:
        decimals = 2
    return f"{value:,.{decimals}f}"


def times(ratio: float) -> str:
    """Write a ratio, as in "0.62×", "1.04×" and "5.7×"."""
    return f"{ratio:.1f}×" if 2 <= ratio < 99.95 else f"{figure(ratio)}×"


def ratio_interval(low: float, high: float) -> str:
    """Write a ratio's interval. An end never reads as 1 unless it is, since that decides."""

    def end(bound: float) -> str:
        text = times(bound).removesuffix("×")
        if text != "1.00" or bound == 1:
            return text
        return f"{min(bound, 0.999) if bound < 1 else max(bound, 1.001):.3f}"

    return f"{end(low)}–{end(high)}"


def interval(rate: Interval) -> str:
    """Write an interval as "low–high", or as "" if there is none."""
    if rate.low is None or rate.high is None:
        return ""
    return f"{figure(rate.low)}–{figure(rate.high)}"


def counted(count: int, noun: str) -> str:
    """Write a count with its noun, as in "1 rank" and "2 ranks"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size_text(size: float) -> str:
    unit, factor = next((pair for pair in _SIZES if size >= pair[1]), _SIZES[-1])
    return f"{figure(size / factor)} {unit}"


def duration_text(seconds: float) -> str:
    unit, factor = next((pair for pair in _DURATIONS if seconds >= 2 * pair[1]), _DURATIONS[-1])
    return f"{figure(seconds / factor)} {unit}"


def layout_cost(layout: LayoutDetails) -> str:
    """Write the size, build time and quality of a copy of the data."""
    quality = "lossless" if layout.psnr_db is None else f"PSNR {layout.psnr_db:.1f} dB"
    return (
        f"{size_text(layout.bytes)} ({times(layout.bytes / max(1, layout.source_bytes))} the "
        f"source), built in {duration_text(layout.build_s)}, {quality}"
    )


def layout_projection(layout: LayoutDetails) -> list[str]:
    """Write what a copy of the whole dataset would cost, if `data.limit` left some out."""
    if layout.whole_bytes is None:
        return []
    build = f", and {duration_text(layout.whole_build_s)} to build" if layout.whole_build_s else ""
    return [f"the whole dataset would take about {size_text(layout.whole_bytes)}{build}"]


def abridged(lines: list[str], details_key: str) -> list[str]:
    """Cut a long list short, and say under which key of the details the rest is."""
    left_out = len(lines) - _MOST_LISTED
    if left_out <= 0:
        return lines
    rest = f"and {left_out:,} more (details.{details_key} in {RESULT_FILE})"
    return [*lines[:_MOST_LISTED], rest]


def error_line(error: str) -> str:
    """Write an error as one line. Of a traceback in it, only the final exception is kept."""
    first, *rest = _FRAMES.split(error)
    return " ".join(" ".join([first, *rest[-1:]]).split())


def unit_of(result: Result) -> str:
    """Return what this run's samples are called, in the plural."""
    return result.details.sample_unit or "samples"


def title_parts(result: Result) -> list[str]:
    """Name what ran: the task unless it is bench, then the data, the sampler and the backend.

    A user's loader that ran as given has no sampler or backend, so its class is named instead.
    """
    settings = flatten(result.config)
    task = settings.get("task")
    parts = [] if task in ("bench", None) else [task]
    parts.append(
        settings.get("data.target") or settings.get("data.command") or settings.get("data")
    )
    if result.details.as_is and task != "watch":
        parts.append(result.details.loader)
    elif task not in ("scan", "watch"):
        parts += [settings.get("sampler"), settings.get("backend")]
    return [str(part) for part in parts]


def machine_facts(result: Result) -> dict[str, str]:
    """Return the hardware and the versions of packages that a run had."""
    versions = result.env.get("versions")
    facts = {key: result.env.get(key) for key in _MACHINE_KEYS}
    facts |= versions if isinstance(versions, dict) else {}
    return {
        key: ", ".join(map(str, value)) if isinstance(value, list) else str(value)
        for key, value in facts.items()
        if value
    }


def setting_text(value: Any) -> str:
    """Write a value as it would be typed in an override."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return f"{value:g}" if isinstance(value, float) else str(value)


def command_of(result: Result) -> str:
    """Return the shell command that repeats a run."""
    return command_line(result, plain_overrides(result))


def plain_overrides(result: Result) -> list[str]:
    """Return a run's arguments as a person would type them, without those that steered a sweep."""
    return [
        _NEEDLESS_QUOTES.sub(r"\1\2", override)
        for override in result.overrides
        if not override.startswith(("resume=", "parallel=", "data.command="))
    ]


def command_line(result: Result, arguments: list[str]) -> str:
    """Return the shell command that runs the harness with these arguments, on a run's ranks."""
    ranks = launched_ranks(result)
    if script := script_words(result):  # whose own launcher starts the ranks
        ours = [word for word in arguments if word != "data=custom"]
        return _shell_line(result, ["python", "-m", "harness", *ours, "--", *script])
    launcher = ["torchrun", f"--nproc-per-node={ranks}"] if ranks else ["python"]
    return _shell_line(result, [*launcher, "-m", "harness", *arguments])


def watch_command(result: Result, arguments: list[str]) -> str:
    """Return the shell command that trains with a run's script under `task=watch`."""
    return _shell_line(result, ["harness", "task=watch", *arguments, "--", *script_words(result)])


def script_words(result: Result) -> list[str]:
    """Return the command that followed `--`, or nothing if a run had none."""
    return shlex.split(str(flatten(result.config).get("data.command") or ""))


def _shell_line(result: Result, words: list[str]) -> str:
    """Quote a command for a shell, to run in the folder where a run was started.

    Only that folder gives the same meaning to relative paths in config files and in users' code.
    """
    line = shlex.join(words)
    if result.cwd:
        line = f"cd {shlex.quote(result.cwd)} && {line}"

    # A tab or another control character would not survive printing. It stands in single quotes.
    def spelled_out(match: re.Match[str]) -> str:
        octal = "".join(f"\\{byte:03o}" for byte in match[0].encode(errors="surrogateescape"))
        return f"""'"$(printf '{octal}')"'"""

    return _UNTYPABLE.sub(spelled_out, line)
