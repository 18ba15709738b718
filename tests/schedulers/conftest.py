import pytest

from schedulers.hosts import NAMES
from support.namespaces import Cluster


@pytest.fixture
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), NAMES) as hosts:
        yield hosts
