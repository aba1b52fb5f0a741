"""Which of a script's DataLoader objects are one loader, and what each is called."""

import sys

import pytest
import torch
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler

from harness.adapters.numbering import LoaderNumbers
from harness.adapters.observing import observe_new_loaders
from harness.system.user_code import is_library

DATA = list(range(100))
HALVES = range(50), range(50, 100)


@pytest.fixture
def numbers():
    observe_new_loaders(None)  # installs the hooks
    return LoaderNumbers(None)


def here():
    return f"test_numbering.py:{sys._getframe(1).f_lineno}"


def over(indices):
    return DataLoader(DATA, 10, sampler=SubsetRandomSampler(indices))


def test_loaders_that_share_a_dataset_and_a_loop_are_named_by_their_own_lines(numbers):
    train, train_place = DataLoader(DATA, 10), here()
    validation, validation_place = DataLoader(DATA, 10), here()
    places = [numbers.find(each).place for each in (train, validation, train, validation)]
    assert places == [train_place, validation_place] * 2


def test_loaders_from_one_helper_get_different_places(numbers):
    first = over(HALVES[0])
    second, place = over(HALVES[1]), here()
    found = [numbers.find(each) for each in (first, second)]
    assert [each.number for each in found] == [0, 1] and found[1].place == place


@pytest.mark.parametrize("build", [over, lambda indices: DataLoader(Subset(DATA, indices))])
def test_loaders_built_in_each_epoch_stay_two(numbers, build):
    seen = []
    for _ in range(3):
        seen.append(numbers.find(build(HALVES[0])).number)
        seen.append(numbers.find(build(HALVES[1])).number)
    assert seen == [0, 1] * 3


def test_a_loader_built_anew_stays_one_even_if_kept_or_built_elsewhere(numbers):
    kept = []
    for _ in range(3):
        kept.append(DataLoader(DATA, 10))
        numbers.find(kept[-1])
    kept.clear()
    numbers.find(DataLoader(DATA, 10))
    assert len(numbers.loaders) == 1
    with torch.no_grad():
        assert numbers.find(DataLoader(DATA, 10)).number == 1


def test_a_loader_is_picked_by_either_of_its_lines(numbers):
    loader, built = DataLoader(DATA), here()
    numbered, iterated = numbers.find(loader), here()
    picks = [LoaderNumbers(pick).is_picked(numbered) for pick in (built, iterated, "other.py:1")]
    assert picks == [True, True, False]


def test_only_a_folder_of_installed_packages_is_a_library():
    assert is_library(torch.__file__) and is_library("/usr/lib/python3/dist-packages/a.py")
    assert not is_library("/home/me/sort-packages/train.py")


def test_a_package_installed_into_any_folder_is_a_library(tmp_path, monkeypatch):
    (tmp_path / "tool-1.0.dist-info").mkdir()
    (tmp_path / "tool-1.0.dist-info/RECORD").write_text("tool/loop.py,sha256=0,1\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert is_library(str(tmp_path / "tool/loop.py"))
    assert not is_library(str(tmp_path / "train.py"))
