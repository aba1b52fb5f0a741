"""These tests use only the public surface, so that they pass unchanged when the internals move."""

import pytest

from tests.compatibility.samples import write_data


@pytest.fixture(scope="session")
def shared_data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("stored_data").resolve())


@pytest.fixture
def data(shared_data, monkeypatch):
    """Work in the folder of the samples' data. Tests must not write to it."""
    monkeypatch.chdir(shared_data)
    return shared_data


@pytest.fixture
def folder(tmp_path):
    """Return a folder for a command to run in, with its own copy of the samples' data."""
    return write_data(tmp_path.resolve())
