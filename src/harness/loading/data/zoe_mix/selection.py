"""Which row of which file each sample id is. Worked out on demand, so it takes no memory."""

from collections.abc import Iterator, Sequence

import numpy as np

from harness.loading.data.zoe_mix.mix_file import Ingredient
from harness.loading.data.zoe_mix.row_file import RowFile
from harness.loading.plan import Ids
from harness.loading.shuffle import permute
from harness.system.errors import InputError

MAX_ROWS = 2**31 - 1
_AT_ONCE = 1 << 20


class Selection:
    """Each file is shuffled and gives its quota, cycling if need be. The whole is then shuffled."""

    def __init__(
        self,
        ingredients: Sequence[Ingredient],
        files: Sequence[RowFile],
        seed: int,
        limit: int | None,
    ) -> None:
        self.ingredients, self.files, self._seed = ingredients, files, seed
        self.quotas = [own.quota(file.usable) for own, file in zip(ingredients, files, strict=True)]
        self.total = sum(self.quotas)
        if not 0 < self.total <= MAX_ROWS:
            raise InputError(
                f"The mix gives {self.total:,} rows, of {sum(file.usable for file in files):,} "
                f"that can be read; it must give 1 to {MAX_ROWS:,}. Check each ratio and num."
            )
        self.size = min(self.total, limit or self.total)
        self._starts = np.cumsum([0, *self.quotas])

    def _places(self, ids: Ids) -> tuple[Ids, Ids]:
        places = permute(ids, self.total, "mix", self._seed)
        files = np.searchsorted(self._starts, places, side="right") - 1
        return files, places - self._starts[files]

    def locate(self, ids: Ids) -> Iterator[tuple[int, Ids, Ids]]:
        """For each file among these ids: its number, the ids that it holds, and their rows."""
        for first in range(0, len(ids), _AT_ONCE):
            some = ids[first : first + _AT_ONCE]
            files, places = self._places(some)
            order = np.argsort(files, kind="stable")
            for own in np.split(order, np.flatnonzero(np.diff(files[order])) + 1):
                number = int(files[own[0]])
                file, ingredient = self.files[number], self.ingredients[number]
                # Seeded by name, so that a change to one source leaves the others' rows alone.
                seed = ingredient.source, ingredient.path.name, self._seed
                usable = permute(places[own] % file.usable, file.usable, *seed)
                yield number, some[own], file.row_numbers(usable)

    def counts(self, ids: Ids | None = None) -> list[int]:
        """How many of these ids each file holds; by default, of all ids."""
        if ids is None and self.size == self.total:
            return self.quotas
        files = self._places(np.arange(self.size) if ids is None else ids)[0]
        return list(map(int, np.bincount(files, minlength=len(self.files))))
