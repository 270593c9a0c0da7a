from functools import cache

import pytest

from tests.images import bases


@pytest.fixture(scope="session")
def vision_base(tmp_path_factory):
    """From a family's name to its folder."""
    return cache(lambda name="idefics3": bases.save(name, tmp_path_factory.mktemp(name)))
