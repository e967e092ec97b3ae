from functools import cache

import pytest

from scripts.support.vision_model import write_vision_model
from tests.images import support


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """Returns the folder of a family's toy model."""
    return cache(lambda family: write_vision_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def started(tmp_path_factory, seeing):
    """Returns the folder of a random adapter for a family's toy model."""
    return cache(lambda family: support.write_adapter(tmp_path_factory.mktemp("adapter"), seeing(family)))


@pytest.fixture
def pictures(tmp_path):
    (tmp_path / "data").mkdir()
    return support.write_pictures(tmp_path / "data")
