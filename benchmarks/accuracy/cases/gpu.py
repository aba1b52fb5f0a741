"""Loops whose step is queued on a GPU, which works on while the host waits for a batch."""

from benchmarks.accuracy.cases.ranks import in_turn, meet
from benchmarks.accuracy.loop import case, sleep_ms


def asynchronous_step(run, ms):
    def step():
        run.gpu.wait()  # as a blocking copy of the batch does
        run.gpu.launch(ms)

    return step


@case(0, uses_gpu=True)
def gpu_hides_wait(run):
    run.train(run.loader(32, read_ms=18), asynchronous_step(run, 25))


@case(0.33, uses_gpu=True)
def gpu_hides_part(run):
    run.train(run.loader(30, read_ms=30), asynchronous_step(run, 20))


@case(0.33, uses_gpu=True)
def gpu_synchronising_step(run):
    def step():
        run.gpu.launch(20)
        run.gpu.wait()  # as loss.item() does

    run.train(run.loader(30, read_ms=10), step)


@case(0.5, uses_gpu=True)
def gpu_no_sync_starved(run):
    run.train(run.loader(30, read_ms=30), lambda: run.gpu.launch(15))


@case(0, uses_gpu=True)
def gpu_no_sync_ahead(run):
    """The host is always inside the loader, and yet runs ever further ahead of the GPU."""
    run.train(run.loader(32, read_ms=15), lambda: run.gpu.launch(25))


@case(0.32, uses_gpu=True)
def gpu_launch_bound(run):
    """The host launches small kernels more slowly than the GPU runs them."""

    def step():
        for _ in range(10):
            run.gpu.launch(1)
            sleep_ms(2)

    run.train(run.loader(30, read_ms=10), step)


@case(0.42, ranks=2, uses_gpu=True)
def gpu_ranks(run):
    """The ranks stall in turn, and the last step's kernels hide 20 ms of each stall."""

    def step():
        run.gpu.wait()
        meet()
        run.gpu.launch(20)

    run.train(run.loader(26, in_turn(run, 35)), step)
