"""What Dask's own executor does not offer by a public name."""

from typing import Any


def client_of(executor: Any) -> tuple[Any, dict[str, Any]]:
    """A `ClientExecutor`'s client, and what it passes to `submit`."""
    return executor._client, executor._kwargs
