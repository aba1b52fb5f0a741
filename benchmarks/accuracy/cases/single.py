"""Loops in one process, on the CPU."""

import queue
import threading
import time

import torch

from benchmarks.accuracy.loop import BATCH_SIZE, SlowDataset, case, sleep_ms


@case(0.5)
def no_workers(run):
    run.train(run.loader(30, read_ms=15), step=15)


@case(0.5)
def two_workers(run):
    run.train(run.loader(30, read_ms=60, workers=2), step=15)


@case(0.01)
def well_fed(run):
    run.train(run.loader(36, read_ms=10, workers=2), step=25)


@case(0.32)
def bursts(run):
    """The prefetch queue hides 40 ms of each slow batch."""
    run.train(run.loader(36, lambda step: 150 if step % 12 == 6 else 2, workers=1), step=20)


@case(0.49)
def restarting_workers(run):
    options = {"persistent_workers": False, "worker_init_fn": lambda _: sleep_ms(150)}
    run.train(run.loader(8, read_ms=2, workers=2, **options), step=20, epochs=6)


@case(0.5)
def slow_first_step(run):
    run.train(run.loader(30, read_ms=10), lambda: sleep_ms(10 if run.step else 1000))


@case(0.5)
def checkpoints(run):
    """A checkpoint is not the steady state, and watch reports it apart."""

    def step():
        sleep_ms(10)
        if run.step == 40:
            run.set_apart()
            sleep_ms(1200)

    run.train(run.loader(30, read_ms=10), step)


@case(0.19)
def gradient_accumulation(run):
    """The worker is fast enough on average, but the short steps empty its queue."""
    run.train(run.loader(52, 12, workers=1), lambda: sleep_ms(44 if run.step % 4 == 3 else 4))


@case(0.25)
def validation_in_mid_epoch(run):
    """The validation has its own loader, whose far longer waits are not training's."""
    validation = run.loader(8, read_ms=25)

    def step():
        sleep_ms(15)
        if run.step % 36 == 18:
            run.set_apart()
            with torch.no_grad():
                for _batch in validation:
                    sleep_ms(3)

    run.train(run.loader(36, read_ms=5), step)


@case(0.33)
def busy_step(run):
    """The step computes in Python, so that it pays for any thread of ours that takes the GIL."""

    def step():
        end = time.thread_time() + 0.02
        while time.thread_time() < end:
            sum(range(500))

    run.train(run.loader(30, read_ms=10), step)


def get_batch(read_ms):
    sleep_ms(read_ms)
    return torch.zeros(BATCH_SIZE, 32), torch.zeros(BATCH_SIZE, 32)


@case(0.4, settings=(f"watch.function={__file__}:get_batch",))
def batch_function(run):
    run.begin()
    for _ in range(72):
        get_batch(0 if run.is_free else 10)
        sleep_ms(15)
        run.end_step()


def take_prefetched(batches):
    return batches.get()


@case(0.33, settings=(f"watch.function={__file__}:take_prefetched",))
def prefetch_thread(run):
    """The thread is always inside the DataLoader, but training waits a third of the time."""
    loader, batches = run.loader(30, read_ms=30), queue.Queue(2)

    def prefetch():
        for _ in range(2):
            for batch in loader:
                batches.put(batch)

    run.begin()
    threading.Thread(target=prefetch, daemon=True).start()
    for _ in range(2 * len(loader)):
        take_prefetched(batches)
        sleep_ms(20)
        run.end_step()


@case(0.5, needs=("nvidia.dali.plugin.pytorch",))
def dali_on_cpu(run):
    from nvidia.dali import fn, pipeline_def
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    def read():
        sleep_ms(15)
        return torch.zeros(BATCH_SIZE, 16, 16, 3, dtype=torch.uint8).numpy()

    @pipeline_def(batch_size=BATCH_SIZE, num_threads=1, device_id=None)
    def pipeline():
        return fn.flip(fn.external_source(read, layout="HWC"))

    loader = DALIGenericIterator(pipeline(), ["image"], size=30 * BATCH_SIZE, auto_reset=True)
    run.train(run.switch(loader), step=15)


@case(0.5, needs=("harness.api",))
def open_loader(run):
    import harness

    settings = f"batch_size={BATCH_SIZE}", "backend.workers=1", "backend.persistent=true"
    with harness.open_loader(*settings, "device=cpu", dataset=SlowDataset(30, 30)) as loader:
        run.train(run.switch(loader), step=15)
