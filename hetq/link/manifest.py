"""What an emitted program declares, read from the structure that its `.pte` was written from."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from hetq.results.needs import CORE, Port

_LIBRARIES = {
    "portable": "kernels/portable/functions.yaml",
    "quantized": "kernels/quantized/quantized.yaml",
}
_IN_THE_CORE = re.compile(r"executorch_prim::|aten::(sym_\w+|_local_scalar_dense)\b")


@dataclass(frozen=True)
class Manifest:
    backends: tuple[str, ...]
    kernels: Mapping[str, tuple[str, ...]]
    arena_bytes: int
    constant_bytes: int
    """Of the weights that kernels read. A delegate holds its own."""
    ports: Mapping[str, tuple[tuple[Port, ...], tuple[Port, ...]]]
    """Each method's inputs and outputs. Among the outputs, inputs that it writes to come first."""


def manifest(program: Any, names: Collection[str]) -> Manifest:
    """`names` are those of the methods that compute something."""
    methods = [method for method in program.execution_plan if method.name in names]
    kernels = defaultdict(list)
    operators = (op for method in methods for op in method.operators)
    for name in sorted({f"{op.name}.{op.overload}".rstrip(".") for op in operators}):
        kernels[library_of(name)].append(name)
    constants = {
        (value.data_buffer_idx, value.allocation_info is None): _port(value).nbytes
        for value in (each.val for method in methods for each in method.values)
        if getattr(value, "data_buffer_idx", 0)
    }
    # The first arena is reserved, and those after the second hold the state that methods share.
    sizes = [method.non_const_buffer_sizes for method in methods]
    return Manifest(
        tuple(sorted({delegate.id for method in methods for delegate in method.delegates})),
        {library: tuple(names) for library, names in sorted(kernels.items())},
        sum(sum(each[1:2]) for each in sizes) + max(sum(each[2:]) for each in sizes),
        sum(constants.values()),
        {m.name: (_ports(m, m.inputs), _ports(m, m.outputs)) for m in methods},
    )


def _ports(method: Any, indices: Sequence[int]) -> tuple[Port, ...]:
    return tuple(_port(method.values[index].val) for index in indices)


def library_of(operator: str) -> str:
    """An operator that ExecuTorch's lists do not have goes by its namespace."""
    if _IN_THE_CORE.match(operator):
        return CORE
    namespace = operator.partition("::")[0]
    # The host has a few ATen kernels, such as the inverse FFT, in no other library.
    return _listed().get(operator, "optimized" if namespace == "aten" else namespace)


@cache
def _listed() -> dict[str, str]:
    return {
        name if "::" in name else f"aten::{name}": library
        for library, path in _LIBRARIES.items()
        for name in re.findall(
            r"^- (?:op|func): ([\w:.]+)", (files("executorch") / path).read_text("utf-8"), re.M
        )
    }


def _port(value: Any) -> Port:
    from executorch.exir.tensor import get_scalar_type

    if not hasattr(value, "sizes"):
        return Port("", type(value).__name__.lower(), None)
    dtype, shape = get_scalar_type(value.scalar_type), tuple(map(int, value.sizes))
    name, nbytes = str(dtype).removeprefix("torch."), math.prod(shape) * dtype.itemsize
    return Port("", name, shape, tuple(value.dim_order), nbytes, bool(value.shape_dynamism))
