"""The private parts of DALI that the backends use still do what we need."""

import multiprocessing

import numpy as np
import pytest

from harness.loading.backends.dali.internals import stop_pipeline

pytestmark = pytest.mark.dali


def test_stop_pipeline_ends_the_workers_while_the_pipeline_is_still_referenced():
    from nvidia.dali import backend, fn

    from harness.loading.backends.dali.pipeline import define_pipeline

    pipeline = define_pipeline(
        lambda: (fn.external_source(lambda info: np.zeros(1), batch=False, parallel=True),),
        batch_size=1,
        num_threads=1,
        py_num_workers=2,
        py_start_method="spawn" if backend.IsDriverInitialized() else "fork",
    )
    children_before = set(multiprocessing.active_children())
    pipeline.build()
    pipeline.run()
    workers = set(multiprocessing.active_children()) - children_before
    assert len(workers) == 2

    stop_pipeline(pipeline)
    assert not any(worker.is_alive() for worker in workers), "DALI has changed: see internals.py"
