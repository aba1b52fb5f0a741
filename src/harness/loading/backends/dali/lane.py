"""One pipeline that reads a fixed list of samples, without ever holding up Python's threads."""

from typing import Any

import torch

from harness.loading.backends.dali.pipeline import check_count, define_pipeline, tensors_of
from harness.loading.workload import DaliGraph


class Lane:
    """A pipeline that starts to read as soon as it is built, and stops at its last sample.

    `Pipeline.build` and `reader_meta` hold the GIL, so they must not be the ones to open the files.
    The graph's reader has `lazy_init`, which leaves that to DALI's threads, and it is asked for its
    count only once it has given an output.
    """

    def __init__(
        self, graph: DaliGraph, gpu: int | None, output_size: int, threads: int, ahead: int
    ) -> None:
        self._graph = graph
        outputs = -(-graph.samples // output_size)
        depth = min(ahead, outputs)
        self._unscheduled = outputs - depth
        self._is_counted = False
        self._pipeline = define_pipeline(
            graph.define,
            device_id=gpu,
            batch_size=output_size,
            num_threads=threads,
            prefetch_queue_depth=depth,
        )
        self._pipeline.schedule_run()  # the first call builds it, and fills its queue

    def next_tensors(self, device: torch.device, ragged: bool) -> list[Any]:
        """Wait for the next output, and return a copy of it on the device."""
        outputs = self._pipeline.outputs()
        if not self._is_counted:
            check_count(self._pipeline, self._graph)
            self._is_counted = True
        if self._unscheduled:  # past the end, the reader would start on its list again
            self._unscheduled -= 1
            self._pipeline.schedule_run()
        return tensors_of(outputs, device, ragged)
