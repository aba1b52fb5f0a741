"""Map each sample id to a row of a file. The map is computed on demand, so it takes no memory."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from harness.loading.data.zoe_mix.mix_file import Ingredient
from harness.loading.data.zoe_mix.row_file import RowFile
from harness.loading.plan import PLAN_BYTES_PER_SAMPLE, Ids
from harness.loading.shuffle import permute
from harness.system.errors import InputError
from harness.system.memory import require_memory

MAX_ROWS = 2**31 - 1
_IDS_AT_ONCE = 1 << 20  # bounds the temporary arrays


class Selection:
    """The rows that a mix takes from its files, numbered as samples.

    Each file is shuffled and gives its quota of rows, starting over if it has too few. All those
    rows are then shuffled together, and `limit` keeps the first of them.
    """

    def __init__(
        self,
        ingredients: Sequence[Ingredient],
        files: Sequence[RowFile],
        seed: int,
        limit: int | None,
    ) -> None:
        self.ingredients = ingredients
        self.files = files  # one for each ingredient
        self._seed = seed
        self.quotas = [
            ingredient.quota(file.usable)
            for ingredient, file in zip(ingredients, files, strict=True)
        ]
        if any(file.rows for file in files) and not any(file.usable for file in files):
            paths = ", ".join(dict.fromkeys(str(file.path) for file in files[:3]))
            raise InputError(
                f"No row of {paths} can be trained on: each is bad, too long, excluded, or "
                "switched off by its label or weights. data.on_error=fail names the bad ones."
            )
        self.total = sum(self.quotas)  # before the limit
        if not 0 < self.total <= MAX_ROWS:
            raise InputError(
                f"The mix gives {self.total:,} rows, of {sum(file.usable for file in files):,} "
                f"that can be used; it must give 1 to {MAX_ROWS:,}. Check each ratio and num."
            )
        self.size = min(self.total, limit or self.total)
        what, remedy = f"A mix of {self.size:,} rows", "Lower each ratio or num in the mix file."
        require_memory(self.size * PLAN_BYTES_PER_SAMPLE, what, remedy)
        self._starts = np.cumsum([0, *self.quotas])

    @property
    def is_limited(self) -> bool:
        """Whether `data.limit` leaves out some of the mix."""
        return self.size < self.total

    def locate(self, ids: Ids) -> Iterator[tuple[int, Ids, Ids]]:
        """Group the ids by file, and yield a file's number, its ids and their row numbers.

        Among very many ids, a file may be yielded more than once.
        """
        for start in range(0, len(ids), _IDS_AT_ONCE):
            some_ids = ids[start : start + _IDS_AT_ONCE]
            files, positions = self._quota_positions(some_ids)
            order = np.argsort(files, kind="stable")
            for group in np.split(order, np.flatnonzero(np.diff(files[order])) + 1):
                number = int(files[group[0]])
                file, ingredient = self.files[number], self.ingredients[number]
                # Seeded by name, so that a change to one source leaves the others' rows alone.
                seed = ingredient.source, ingredient.path.name, self._seed
                usable = permute(positions[group] % file.usable, file.usable, *seed)
                yield number, some_ids[group], file.row_numbers(usable)

    def read(self, ids: Ids) -> Iterator[tuple[int, RowFile, dict[str, Any]]]:
        """Yield each id with its file and its row, grouped by file. Holes are passed over."""
        for number, file_ids, rows in self.locate(ids):
            file = self.files[number]
            for id_, row in zip(file_ids.tolist(), rows.tolist(), strict=True):
                if row not in file.holes:
                    yield id_, file, file.read(row)[0]

    def selected(self, rows: Mapping[RowFile, Ids]) -> dict[RowFile, Ids]:
        """Return, for each file, those of these rows that the mix takes."""
        taken = {file: np.zeros(file.rows, bool) for file in rows}
        pairs = zip(self.files, self.quotas, strict=True)
        whole = {file for file, quota in pairs if quota >= file.usable and not self.is_limited}
        for file in whole & rows.keys():
            taken[file][:] = True
            taken[file][file.left_out] = False
        if any(len(numbers) for file, numbers in rows.items() if file not in whole):
            for number, _, numbers in self.locate(np.arange(self.size)):
                taken[self.files[number]][numbers] = True
        return {file: numbers[taken[file][numbers]] for file, numbers in rows.items()}

    def counts(self, ids: Ids | None = None) -> list[int]:
        """Count how many of these ids, or by default of all ids, each file holds."""
        if ids is None:
            if not self.is_limited:
                return self.quotas
            ids = np.arange(self.size)
        files, _ = self._quota_positions(ids)
        return [int(count) for count in np.bincount(files, minlength=len(self.files))]

    def _quota_positions(self, ids: Ids) -> tuple[Ids, Ids]:
        """Return the number of each id's file, and its position in that file's quota."""
        positions = permute(ids, self.total, "mix", self._seed)
        files = np.searchsorted(self._starts, positions, side="right") - 1
        return files, positions - self._starts[files]
