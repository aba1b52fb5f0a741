"""What the user should know about a mix's rows: warnings, a scan's remarks, and what is trained."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from harness.loading.data.zoe_mix.row_file import RowFile
from harness.loading.data.zoe_mix.rows import SWITCHED_OFF
from harness.loading.plan import Ids
from harness.loading.workload import Remark

_MOST_WARNINGS = 10
_EXAMPLE_CHARACTERS = 40  # of each turn
_EXAMPLE_TURNS = 6


class Findings:
    """The rows that each note applies to. A note is worded to follow a number of rows."""

    def __init__(self, files: Iterable[RowFile]) -> None:
        self._rows: dict[str, dict[RowFile, Ids]] = defaultdict(dict)
        for file in files:
            for note, rows in file.notes().items():
                self._add(note, file, rows)

    def _add(self, note: str, file: RowFile, rows: Ids) -> None:
        hidden = list(file.excluded) if note == SWITCHED_OFF else file.left_out
        if len(rows := np.setdiff1d(rows, hidden)):
            self._rows[note][file] = np.union1d(self._rows[note].get(file, rows), rows)

    def add_measured(self, file: RowFile, lengths: pa.Table, max_length: int) -> None:
        """Add what only the rows' tokens show."""
        is_cut = lengths["too_long"].to_numpy() & (lengths["length"].to_numpy() > 0)
        self._add(
            f"are cut to data.max_length={max_length}", file, lengths["row"].to_numpy()[is_cut]
        )

    def warnings(self) -> list[str]:
        counts = {note: sum(map(len, rows.values())) for note, rows in self._rows.items()}
        warnings = []
        for note in sorted(counts, key=lambda note: (note != SWITCHED_OFF, -counts[note])):
            file, rows = next(iter(self._rows[note].items()))
            warnings.append(f"{counts[note]:,} of the rows {note}, such as {file.place(rows[0])}.")
        if (more := len(warnings) - _MOST_WARNINGS) > 0:
            warnings[_MOST_WARNINGS:] = [f"task=scan lists {more:,} more remarks on the rows."]
        return warnings

    def places(self, note: str) -> list[str]:
        by_file = self._rows.get(note, {})
        return [file.place(row) for file, rows in by_file.items() for row in rows.tolist()]

    def remarks(self) -> dict[str, Remark]:
        others = enumerate((note for note in self._rows if note != SWITCHED_OFF), 1)
        kinds = {"no_labels": SWITCHED_OFF} | {f"rows_{number}": note for number, note in others}
        return {kind: Remark(f"of the rows {n}", self.places(n)) for kind, n in kinds.items()}


def marked_turns(row: dict[str, Any]) -> str:
    """Return the start of a row's turns on one line, with what is trained on in brackets."""
    turns = []
    for message, is_trained in zip(row["messages"][:_EXAMPLE_TURNS], row["trained"], strict=False):
        text = " ".join(message["content"][: 4 * _EXAMPLE_CHARACTERS].split())
        text = text[:_EXAMPLE_CHARACTERS] + "…" * (len(text) > _EXAMPLE_CHARACTERS)
        turns.append(f"{message['role']}: " + (f"⟦{text}<|im_end|>⟧" if is_trained else text))
    return " | ".join(turns)
