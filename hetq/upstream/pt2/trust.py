"""What a `.pt2` may name: operators, identifiers and constants.

torch turns a graph into Python source and pastes names into it unescaped, and it imports the
modules that a file mentions. Here each such string is looked up in a table or proved inert.
"""

import keyword
from functools import cache
from typing import Any

from hetq.jobs.operators import defines


class NeedsCode(Exception):
    """The file holds something that could run code. The message is a noun phrase for it."""


class UnknownOperator(NeedsCode):
    """One that is neither torch's nor of a library that the user has named."""


_ARITHMETIC = "getitem add sub mul truediv floordiv mod pow neg pos abs lshift rshift"
_LOGIC = "eq ne lt le gt ge and_ or_ not_"
_SYMBOLIC = "sym_int sym_float sym_ite sym_max sym_min sym_not _sym_sqrt sym_sum"
_FUNCTIONS = {
    **{f"_operator.{name}": f"operator.{name}" for name in f"{_ARITHMETIC} {_LOGIC}".split()},
    **{f"torch.{name}": f"torch.{name}" for name in _SYMBOLIC.split()},
    **{name: name for name in ("math.ceil", "math.floor", "math.trunc", "builtins.round")},
}
"""Functions of Python, by their names in a file, and their public names."""

_CONTROL_FLOW = {
    "associative_scan",
    "auto_functionalized",
    "auto_functionalized_v2",
    "cond",
    "invoke_subgraph",
    "map_impl",
    "out_dtype",
    "scan",
    "while_loop",
    "with_effects",
    "wrap_with_autocast",
    "wrap_with_set_grad_enabled",
}

LIBRARIES = {
    "aten": "torch",
    "export": "torch.export.custom_ops",
    "prims": "torch._prims",
    "quantized_decomposed": "torch.ao.quantization.fx._decomposed",
    "torchao": "torchao.quantization.quant_primitives",
    "torchvision": "torchvision",
}
"""Namespaces of operators that only compute, and the module that registers each."""


@cache
def operator_name(saved: str) -> str:
    """The name in a `Step` of the operator that a file calls `saved`."""
    if saved in _FUNCTIONS:
        return _FUNCTIONS[saved]
    match saved.split("."):
        case ["torch", "ops", "higher_order", op] if op in _CONTROL_FLOW:
            return f"higher_order.{op}"
        case ["torch", "ops", space, op, overload] if space in LIBRARIES or defines(space, op):
            return f"{space}.{op}.{overload}"
    raise unknown_operator(saved)


@cache
def is_tensor_operator(saved: str) -> bool:
    return operator_name(saved).count(".") == 2


def unknown_operator(saved: str) -> NeedsCode:
    return UnknownOperator(f"a call of {saved!r}, which is not one of torch's tensor operators")


def pickled_object(name: str) -> NeedsCode:
    return NeedsCode(f"{name!r} as a pickled object")


def identifier(name: str) -> str:
    """A name that is safe as a variable in generated code."""
    if not name.isidentifier() or keyword.iskeyword(name):
        raise NeedsCode(f"the name {name!r}, which torch would paste into Python source")
    return name


def inert(value: Any) -> Any:
    """A key or a constant that is safe between quotes in generated code."""
    if isinstance(value, str):
        safe = value.isprintable() and not ('"' in value or "'" in value or "\\" in value)
    else:
        safe = value is None or isinstance(value, int | float)
    if not safe:
        raise NeedsCode(f"the value {value!r}, which torch would paste into Python source")
    return value


def attribute_path(path: str) -> str:
    """The dotted name of a weight, along which torch gets and sets attributes."""
    if "__" in path and any(part[:2] == part[-2:] == "__" for part in path.split(".")):
        raise NeedsCode(f"a weight named {path!r}, which reaches into Python's own attributes")
    return str(inert(path))
