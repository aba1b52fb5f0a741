"""What splitting the same cores between ranks costs."""

from benchmarks.rig import Claim, alternate, command_rate, drives, ratio


def claims():
    epoch = f"data.path={drives()}", "measure.epochs=1", "device=cpu"
    one, two = "1 rank, 2 workers", "2 ranks, 1 worker each"
    rates = alternate(
        {
            one: (command_rate, *epoch, "backend.workers=2"),
            two: (command_rate, *epoch, "backend.workers=1", "ranks=2"),
        },
        "clips/s",
    )
    yield Claim(f"{two} / {one}", ratio(rates, two, one), at_least=0.9)
