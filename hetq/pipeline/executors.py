"""Who runs a project's jobs."""

import os
from concurrent.futures import Executor
from importlib.util import find_spec
from typing import TYPE_CHECKING, TypeAlias

from hetq.errors import InputError
from hetq.upstream.dask_names import client_of

if TYPE_CHECKING:
    from distributed import Client

ExecutorSource: TypeAlias = "Executor | Client | str"


def cluster_of(given: "ExecutorSource | None") -> Executor | None:
    """For a Dask client, its executor or its scheduler's address. The caller shuts it down."""
    given = given or os.environ.get("HETQ_CLUSTER")
    if not given or not (
        isinstance(given, str) or type(given).__module__.startswith("distributed.")
    ):
        return None
    if not find_spec("distributed"):
        raise InputError("A cluster needs Dask. Install hetq with the extra dask.")
    from hetq.jobs.cluster import Cluster, connected

    if isinstance(given, str):
        return Cluster(connected(given))
    return Cluster(*client_of(given)) if isinstance(given, Executor) else Cluster(given)
