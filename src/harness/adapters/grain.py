"""The adapter of Grain's DataLoader and datasets, whose state is kept by their iterators."""

from collections.abc import Iterator
from typing import Any

from harness.adapters.base import LoaderAdapter
from harness.adapters.iterable import END, IterableAdapter
from harness.adapters.target import Target
from harness.system.user_code import user_code


def adapt(target: Target) -> LoaderAdapter | None:
    if target.package_of_base("DataLoader") == "grain":
        dataset = target.value._dataset  # the only place that shows its operations in order
    elif "grain" in map(target.package_of_base, ("IterDataset", "MapDataset")):
        dataset = target.value
    else:
        return None
    per_batch = target.data.per_batch
    is_batched = _has_batch_step(dataset) if per_batch is None else per_batch
    if not is_batched and target.package_of_base("MapDataset"):
        return None  # it is an ordinary map-style dataset
    return GrainAdapter(target, is_batched)


def _has_batch_step(dataset: Any) -> bool:
    # Interleaving, which is also how Grain runs workers, does not list its datasets as parents.
    interleaved: Any = getattr(dataset, "_datasets", ())
    sources = [*getattr(dataset, "parents", ()), *([interleaved[0]] if len(interleaved) else [])]
    return "Batch" in type(dataset).__name__ or any(map(_has_batch_step, sources))


class GrainAdapter(IterableAdapter):
    """Runs a Grain pipeline as it is. It is its own `stateful`."""

    _may_be_spent = False

    def __init__(self, target: Target, is_batched: bool) -> None:
        super().__init__(target)
        self.stateful = self
        self._is_batched = is_batched
        self._running: Any = None  # the iterator of the epoch in progress
        self._state_to_load: Any = None
        if not is_batched:
            self.notes.warnings.append(
                "The pipeline has no batch step, so each element counts as one sample. If its "
                "elements are batches, pass data.per_batch=true."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"iterator": None if self._running is None else self._running.get_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state_to_load = state["iterator"]

    def close(self) -> None:
        with user_code():
            self._end_iteration()
        super().close()

    def _iterator(self) -> Iterator[Any]:
        self._end_iteration()
        self._running = batches = super()._iterator()
        if self._state_to_load is not None:
            self._running.set_state(self._state_to_load)
            self._state_to_load = None
        return batches

    def _next_batch(self, batches: Iterator[Any]) -> Any:
        batch = super()._next_batch(batches)
        if batch is END:
            self._end_iteration()
        return batch

    def _end_iteration(self) -> None:
        if hasattr(self._running, "close"):
            self._running.close()
        self._running = None

    def _guess_samples(self, batch: Any) -> int:
        return super()._guess_samples(batch) if self._is_batched else 1
