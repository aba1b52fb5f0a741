"""What a layout costs, and when it has paid for itself: the answer to `data.layout` sweeps."""

from collections.abc import Sequence

from harness.report.formatting import figure, times
from harness.report.runs import Run, differing
from harness.results.details import LayoutDetails
from harness.results.result import Result


def size_text(size: float) -> str:
    unit, factor = next((pair for pair in _SIZES if size >= pair[1]), _SIZES[-1])
    return f"{figure(size / factor)} {unit}"


def duration_text(seconds: float) -> str:
    unit, factor = next((pair for pair in _DURATIONS if seconds >= 2 * pair[1]), _DURATIONS[-1])
    return f"{figure(seconds / factor)} {unit}"


_SIZES = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3))
_DURATIONS = (("h", 3600), ("min", 60), ("s", 1))


def layout_lines(result: Result) -> list[str]:
    """Describe a run's copy, if it read one."""
    layout = result.details.layout
    if layout is None or layout.name == "source":
        return []
    return [f"{layout.name}: {_cost(layout)}", *_projection(layout), f"kept in {layout.folder}"]


def _cost(layout: LayoutDetails) -> str:
    quality = "lossless" if layout.psnr_db is None else f"PSNR {layout.psnr_db:.1f} dB"
    return (
        f"{size_text(layout.bytes)} ({times(layout.bytes / max(1, layout.source_bytes))} the "
        f"source), built in {duration_text(layout.build_s)}, {quality}"
    )


def _projection(layout: LayoutDetails) -> list[str]:
    if layout.whole_bytes is None:
        return []
    build = f", and {duration_text(layout.whole_build_s)} to build" if layout.whole_build_s else ""
    return [f"the whole dataset would take about {size_text(layout.whole_bytes)}{build}"]


def compare_layouts(ranked: Sequence[Run]) -> list[str]:
    """Set each copy's `payback_epochs`, and return a sentence for each layout's fastest run."""
    layouts = {run: run.result.details.layout for run in ranked if run.result.details.layout}
    if all(layout and layout.name == "source" for layout in layouts.values()):
        return []
    sources = [run for run, layout in layouts.items() if layout and layout.name == "source"]
    sentences: dict[str, str] = {}
    for run, layout in layouts.items():
        assert layout is not None
        if layout.name == "source":
            parts = [size_text(layout.bytes)]
        else:
            parts = [_cost(layout), *_payback(run, layout, sources)]
        sentences.setdefault(layout.name, "; ".join([*parts, *_projection(layout)]))
    return [f"data.layout={name}: {text}." for name, text in sentences.items()]


def _payback(run: Run, layout: LayoutDetails, sources: Sequence[Run]) -> list[str]:
    """Compare a copy with the run on the source that differs from it least."""
    if not sources or not run.result.details.samples:
        return []
    source = min(sources, key=lambda other: len(differing([run.settings, other.settings])))
    assert source.rate.mean and run.rate.mean
    saved_s = run.result.details.samples * (1 / source.rate.mean - 1 / run.rate.mean)
    if saved_s <= 0:
        return ["it is no faster than the source, so it never pays for itself"]
    run.payback_epochs = layout.build_s / saved_s
    return [f"it pays for itself after {figure(run.payback_epochs)} epochs"]
