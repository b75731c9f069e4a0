"""ExecuTorch's runtime on this host."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import Any

from executorch.runtime import Runtime

# After the runtime. Loaded before it, they make XNNPACK run some ten times slower.
import executorch.kernels.quantized  # noqa: F401  # isort: skip

from hetq.ir import ops
from hetq.ir.language import ATTENTION
from hetq.ir.program import GETITEM, Program


@cache
def has_kernel(op: str) -> bool:
    if op == "higher_order.while_loop":
        return False  # the emitter has no instructions for it
    if not op.startswith("edge.") or op.split(".")[2] in (
        "sym_size",
        "view_copy",
        "_local_scalar_dense",
        ATTENTION,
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


@cache
def load_language_kernels() -> None:
    """The fused attention and the cache's update, as operators and as kernels."""
    import_module("executorch.extension.llm.custom_ops.custom_ops")


def load(
    pte: bytes | str, methods: Sequence[str] = ("forward",), ptd: str | None = None
) -> Callable[..., Sequence[Any]]:
    """From bytes or a path, at the first call, which may name a method after its inputs.

    All are loaded together, since loading one gives any state that they share its first values.
    """

    @cache
    def program() -> Any:
        loaded = Runtime.get().load_program(pte, data_path=ptd)
        for name in methods:
            loaded.load_method(name)
        return loaded

    # Through the program, which owns the bytes that a method reads.
    return lambda inputs, method=methods[0]: program().load_method(method).execute(inputs)
