"""ExecuTorch's runtime on this host."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from executorch.runtime import Runtime

# After the runtime. Loaded before it, they make XNNPACK run some ten times slower.
import executorch.kernels.quantized  # noqa: F401  # isort: skip

from hetq.ir import ops
from hetq.ir.program import GETITEM, Program


@cache
def has_kernel(op: str) -> bool:
    if op == "higher_order.while_loop":
        return False  # the emitter has no instructions for it
    if not op.startswith("edge.") or op.split(".")[2] in (
        "sym_size",
        "view_copy",
        "_local_scalar_dense",
    ):
        return True  # the emitter turns these into instructions of its own
    try:
        schema = ops.resolve(op).to_out_variant()._schema
    except RuntimeError:
        return False
    return f"{schema.name}.{schema.overload_name}" in Runtime.get().operator_registry.operator_names


def lacking_kernels(program: Program) -> set[str]:
    """The steps that call a custom operator which this runtime lacks, or take its result apart."""
    names = set[str]()
    for step in program.steps:
        unpacks = step.op == GETITEM and step.reads[0] in names
        if unpacks or not all(map(has_kernel, Program({}, (step,), ()).operators())):
            names.add(step.name)
    return names


def load(pte: bytes) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """It is loaded at the first call."""
    program = cache(lambda: Runtime.get().load_program(pte))
    # Through the program, which owns the bytes that the method reads.
    return lambda inputs: program().load_method("forward").execute(inputs)
