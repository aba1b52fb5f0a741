"""Whether two backends deliver the same batches."""

import heapq
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch

from harness.adapters.base import LoaderAdapter
from harness.results.record import Finding
from harness.system.torch_internals import keystr, tree_flatten_with_path
from harness.tasks.audit.contact_sheet import Pair, contact_sheet, frames_of
from harness.tasks.audit.findings import finding
from harness.tasks.audit.recording import Clock

# Of the range of pixels, for one sample on average. Two sound decoders differ by about 1%.
_TOLERANCE = 0.03
_PAIRS = 8


class Comparison(NamedTuple):
    findings: list[Finding]
    details: dict[str, Any]
    sheet: bytes | None  # a PNG
    whole: bool


def compare_backends(
    ours: LoaderAdapter, theirs: LoaderAdapter, names: tuple[str, str], clock: Clock
) -> Comparison:
    unequal: list[str] = []
    worst: list[tuple[float, int, Pair]] = []
    steps, pictures, whole = 0, 0, True
    with closing(ours.epoch(0)) as first, closing(theirs.epoch(0)) as second:
        for steps, (a, b) in enumerate(zip(first, second, strict=True), 1):
            if not np.array_equal(a.ids, b.ids):  # type: ignore[arg-type]
                unequal.append(f"the ids at step {steps - 1}")
                continue
            others = _tensors(b.batch)
            for name, tensor in _tensors(a.batch).items():
                other, where = others.get(name), f"{name} at step {steps - 1}"
                if other is None or (tensor.shape, tensor.dtype) != (other.shape, other.dtype):
                    unequal.append(f"the shape or type of {where}")
                elif frames_of(tensor[:1]) is None or not tensor.numel():
                    unequal += [where] * (not torch.allclose(tensor, other, 1e-4, 1e-5, True))
                else:
                    for row, gap in enumerate(_gaps(tensor, other)):
                        by_id = a.ids is not None and len(a.ids) == len(tensor)
                        label = (
                            f"sample {a.ids[row]}"
                            if by_id and a.ids is not None
                            else f"{where}, row {row}"
                        )
                        unequal += [f"{label}, by {gap:.0%}"] * (gap > _TOLERANCE)
                        pictures += 1
                        if tensor[row].any() and (len(worst) < _PAIRS or gap > worst[0][0]):
                            pair = Pair(
                                f"{label}: {gap:.1%} apart", tensor[row].clone(), other[row].clone()
                            )
                            worst = heapq.nlargest(_PAIRS, [*worst, (gap, -pictures, pair)])[::-1]
            if clock.is_up():
                whole = False
                break
    details = {
        "backend": names[1],
        "steps": steps,
        "greatest_pixel_gap": worst[-1][0] if worst else None,
    }
    sheet = contact_sheet([pair for *_, pair in reversed(worst)], names) if worst else None
    what = f"{names[0]} and {names[1]} differ in {len(unequal):,} places"
    fix = "Look at the contact sheet, and at task=scan for rotation, colour tags and frame rates."
    findings = [
        finding(
            "backend_mismatch",
            what,
            fix,
            fails=True,
            count=len(unequal),
            examples=unequal,
            ranks=[0],
        )
    ]
    return Comparison(findings if unequal else [], details, sheet, whole)


def _tensors(batch: Any) -> dict[str, torch.Tensor]:
    leaves = tree_flatten_with_path(batch)[0]
    return {
        keystr(path).strip("[']") or "the batch": own.cpu()
        for path, own in leaves
        if isinstance(own, torch.Tensor)
    }


def _gaps(first: torch.Tensor, second: torch.Tensor) -> list[float]:
    """For each row, as a share of the range."""
    span = 255 if not first.is_floating_point() else max(float(first.max() - first.min()), 1)
    return [
        float((a.float() - b.float()).abs().mean()) / span
        for a, b in zip(first, second, strict=True)
    ]
