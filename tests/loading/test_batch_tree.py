"""Any batch can be walked and rebuilt, whatever its containers, links and size."""

from collections import UserDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace
from typing import Any

import pytest
import torch

from harness.loading.batch_tree import leaves, leaves_of_type, path_name
from harness.loading.batchers.base import to_device

Pair = namedtuple("Pair", "x text")


@dataclass(frozen=True)
class Frozen:
    x: Any
    text: str


@dataclass(slots=True)
class Slotted:
    x: Any
    text: str


@pytest.mark.parametrize(
    "container",
    [
        dict,
        UserDict,
        lambda **fields: defaultdict(list, fields),
        lambda **fields: MappingProxyType(fields),
        Pair,
        Frozen,
        Slotted,
        SimpleNamespace,
    ],
)
@pytest.mark.parametrize("sequence", [list, tuple, deque])
def test_every_tensor_reaches_the_device_in_a_copy_of_its_container(container, sequence):
    batch = sequence([container(x=torch.zeros(2), text="a"), torch.ones(2)])
    assert [path_name(path) for path, _ in leaves(batch)] == ["0.x", "0.text", "1"]
    moved = to_device(batch, torch.device("meta"))
    assert (type(moved), type(moved[0])) == (type(batch), type(batch[0]))
    assert [tensor.is_meta for tensor in leaves_of_type(torch.Tensor, moved)] == [True, True]
    assert [tensor.is_cpu for tensor in leaves_of_type(torch.Tensor, batch)] == [True, True]
    assert dict(leaves(moved))[0, "text"] == "a"


def test_a_dataset_that_a_batch_links_to_is_not_copied_to_the_device():
    dataset = torch.utils.data.TensorDataset(torch.zeros(4))
    moved = to_device({"x": torch.zeros(2), "source": dataset}, torch.device("meta"))
    assert moved["x"].is_meta
    assert moved["source"] is dataset


def test_a_shared_container_is_walked_twice_and_a_cycle_once():
    shared = {"x": 1}
    assert leaves([shared, shared]) == [((0, "x"), 1), ((1, "x"), 1)]
    nodes = [SimpleNamespace(number=number) for number in range(12)]
    for node in nodes:
        node.neighbours = list(nodes)
    assert [leaf for _, leaf in leaves(nodes[0])] == list(range(12))


def test_deep_and_huge_structures_are_cut_short_and_their_siblings_kept():
    deep, doubling = [0], [0]
    for _ in range(10_000):
        deep = [deep]
    for _ in range(30):
        doubling = [doubling, doubling]
    assert leaves([deep, 7]) == [((1,), 7)]
    assert leaves([doubling, 7])[-1] == ((1,), 7)
    found = leaves(SimpleNamespace(corpus=[0] * 10**6, meta={"label": 7}))
    assert len(found) < 200_000
    assert found[-1] == (("meta", "label"), 7)
