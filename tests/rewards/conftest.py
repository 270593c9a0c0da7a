import pytest

from tests.rewards import common


@pytest.fixture(scope="package")
def base(tmp_path_factory):
    return common.save_base(tmp_path_factory.mktemp("stopping-base"))
