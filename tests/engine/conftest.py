import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    """Call it to give the projects opened afterwards an empty cache."""

    def empty():
        monkeypatch.setenv(
            "HETQ_CACHE_DIR", str(tmp_path / f"cache{len(list(tmp_path.iterdir()))}")
        )
        (tmp_path / f"cache{len(list(tmp_path.iterdir()))}").mkdir()

    empty()
    return empty
