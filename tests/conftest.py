import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_folders(tmp_path_factory):
    """No test reads or writes the user's cache or saved projects."""
    os.environ["HETQ_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HETQ_DATA_DIR"] = str(tmp_path_factory.mktemp("data"))
