"""`padding=repeat` for a loader that follows no plan, and so can't read samples to fill slots."""

import numpy as np
import torch

from harness.loading.plan import PADDING
from harness.loading.record import BatchRecord
from harness.loading.workload import Tensors


class RowRepeater:
    """Fills a batch's padded slots with its own rows, or with the last batch's if it has none."""

    def __init__(self) -> None:
        self._last: Tensors | None = None

    def fill(self, record: BatchRecord) -> BatchRecord:
        assert record.ids is not None
        is_real = record.ids != PADDING
        if not is_real.any():
            record.batch = dict(self._last or record.batch)
        elif not is_real.all():
            rows = np.arange(len(is_real))
            rows[~is_real] = np.resize(rows[is_real], int((~is_real).sum()))
            record.batch = {
                name: field[torch.from_numpy(rows)] if field.shape[:1] == rows.shape else field
                for name, field in record.batch.items()
            }
        if is_real.any():
            self._last = record.batch
        return record
