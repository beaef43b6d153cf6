import functools

import pytest

from tests.support import vision


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """Gives the folder of a tiny model of some kind."""
    return functools.cache(lambda kind="idefics3": vision.save(tmp_path_factory.mktemp(kind), kind))
