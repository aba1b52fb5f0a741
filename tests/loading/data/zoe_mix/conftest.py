import pytest

from tests.support.mixes import write_mix


@pytest.fixture(scope="session")
def mix(tmp_path_factory):
    return write_mix(tmp_path_factory.mktemp("mix") / "混合 a=1")
