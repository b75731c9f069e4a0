"""How large a model and its data may be. Each limit is well above real use on a device."""

from hetq.errors import InputError

MIB = 2**20
MAX_OPS = 100_000
MAX_GRAPH_BYTES = 256 * MIB
MAX_GRAPH_CONTAINERS = 80 * MAX_OPS
"""JSON objects and lists. An op needs about 40, and an empty one takes 20 times its text."""
MAX_UNPACKED_BYTES = 16 * 1024 * MIB
MAX_EXPANSION = 100
"""How many times its own size an archive may unpack to, once that is over `MAX_GRAPH_BYTES`."""
MAX_SAMPLES = 100_000
MAX_TEXT_BYTES = 16 * MIB


def check_ops(count: int, name: str) -> None:
    if count > MAX_OPS:
        raise InputError(
            f"{name} has {count:,} ops, and the limit is {MAX_OPS:,}. Export it in parts."
        )


def check_bytes(size: int, limit: int, what: str) -> None:
    if size > limit:
        raise InputError(
            f"{what} takes {size // MIB:,} MiB, and the limit is {limit // MIB:,} MiB."
        )
