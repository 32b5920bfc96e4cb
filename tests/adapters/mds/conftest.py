import pytest

from tests.adapters.mds.folders import NAMES, settle, write


@pytest.fixture
def remote(tmp_path):
    for name in NAMES:
        write(tmp_path / "remote" / name)
    yield tmp_path / "remote"
    settle()


@pytest.fixture
def local(tmp_path):
    return tmp_path / "local"
