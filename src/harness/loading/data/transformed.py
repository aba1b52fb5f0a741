"""`data.transform`: a user's function of each sample, which runs in the workers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from harness.loading.data.labels import NO_CLASS
from harness.loading.data.stacking import column, empty
from harness.loading.global_generators import seeded_globally
from harness.loading.workload import Block, Slots, Tensors
from harness.system import usage
from harness.system.errors import InputError
from harness.system.user_code import find, user_code

_Layout = dict[str, tuple[tuple[int, ...], str]]  # each field's shape and type


class Transform:
    """Calls the function on samples' dicts, with generators seeded by the sample and the epoch.

    It is first called once on `example`, since padding needs the fields that it gives.
    """

    def __init__(self, reference: str, seed: int, example: Mapping[str, Any]) -> None:
        self._reference, self._seed = reference, seed
        self._function: Any = None
        self._layout = _layout_of(self._call(example, 0, 0))
        self.fields = tuple(self._layout)
        self.sample_bytes = sum(
            int(np.prod(shape)) * np.dtype(dtype).itemsize for shape, dtype in self._layout.values()
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_function": None}  # a spawned worker finds it again by its name

    def apply(
        self, samples: Mapping[int, Mapping[str, Any]], failures: dict[int, str], epoch: int
    ) -> Block:
        """Return the block of these samples, by id, after the function."""
        with usage.stage("transform"):
            results = [self._call(sample, id_, epoch) for id_, sample in samples.items()]
        for result in results:
            if (layout := _layout_of(result)) != self._layout:
                raise InputError(
                    f"data.transform={self._reference} must give every sample the same fields, "
                    f"shapes and types, but gave {self._layout} and then {layout}."
                )
        arrays = {name: np.stack([r[name] for r in results]) for name in self.fields if results}
        return Block(np.array(list(samples), np.int64), arrays, {}, failures)

    def collate(self, slots: Slots, device: torch.device) -> Tensors:
        batch = {}
        for name, (shape, dtype) in self._layout.items():
            batch[name] = empty((len(slots), *shape), dtype, device)
            is_signed = np.dtype(dtype).kind in "if"
            for row, value in enumerate(column(slots, name)):
                padding = NO_CLASS if name == "label" and not shape and is_signed else 0
                batch[name][row] = padding if value is None else value
        return batch

    def _call(self, sample: Mapping[str, Any], id_: int, epoch: int) -> dict[str, Any]:
        self._function = self._function or find("data.transform", self._reference)
        given = {name: torch.as_tensor(value) for name, value in sample.items()}
        with seeded_globally("transform", self._seed, epoch, id_), user_code():
            result = self._function(given | {"sample_id": torch.tensor(id_)})
        if not isinstance(result, Mapping):
            raise InputError(
                f"data.transform={self._reference} returned a {type(result).__name__}. It must "
                "return the sample's dict."
            )
        return {k: self._as_array(k, value) for k, value in result.items() if k != "sample_id"}

    def _as_array(self, name: str, value: Any) -> Any:
        try:
            array = np.asarray(value.detach() if isinstance(value, torch.Tensor) else value)
        except (TypeError, ValueError, RuntimeError):
            array = np.array(None)
        if array.dtype.kind not in "biuf":
            kind = getattr(value, "dtype", type(value).__name__)
            raise InputError(
                f"data.transform={self._reference} gave `{name}` as {kind}. Each field must be a "
                "number, or an array or CPU tensor of a type that NumPy has."
            )
        return array


def _layout_of(sample: Mapping[str, Any]) -> _Layout:
    return {name: (value.shape, value.dtype.name) for name, value in sample.items()}


def example_pixels(shape: tuple[int, ...], dtype: str) -> Any:
    """Return noise to try the function on. A flat picture might make it divide by zero."""
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8).astype(dtype)
