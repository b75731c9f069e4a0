"""What a program takes as its inputs, and whether a sample fits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, TensorArgument
from torch.utils import _pytree as pytree

from hetq.errors import InputError, nearest
from hetq.inputs.values import Sample


@dataclass(frozen=True)
class Slot:
    """One flat input: a tensor, a dynamic integer, or a value that the export fixed."""

    name: str
    """The name of its node in the graph."""
    path: str
    """Its place in the call, such as `x` or `cache.0.key`."""
    dtype: torch.dtype | None = None
    shape: tuple[sympy.Expr, ...] = ()
    """For a dynamic integer, its one expression."""
    fixed: bool = False
    value: Any = None


class Signature:
    """The user inputs of a program."""

    def __init__(self, program: ExportedProgram) -> None:
        self._ranges = program.range_constraints
        nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
        specs = program.graph_signature.input_specs
        arguments = [spec.arg for spec in specs if spec.kind == InputKind.USER_INPUT]
        self._parameters = _parameters(program)
        paths = [path for name, spec in self._parameters.items() for path in _paths(name, spec)]
        self.slots = [
            _slot(argument, path, nodes[argument.name].meta.get("val"))
            for argument, path in zip(arguments, paths, strict=True)
        ]
        self.free = [slot for slot in self.slots if not slot.fixed]
        """The inputs that data must give."""

    def flatten(self, call: Any) -> list[Any]:
        """One value for each slot, from the inputs of a call in order, by name or already flat."""
        if isinstance(call, Mapping):
            return self._named(call)
        values = list(call) if isinstance(call, tuple | list) else [call]
        if len(values) == len(self._parameters):
            named = dict(zip(self._parameters, values, strict=True))
            if any(isinstance(value, Mapping | tuple | list) for value in values):
                return self._named(named)
        if len(values) == 2 and isinstance(values[1], Mapping) and isinstance(values[0], tuple):
            return self._named(
                {**dict(zip(self._parameters, values[0], strict=False)), **values[1]}
            )
        values = pytree.tree_leaves(values)
        if len(values) == len(self.slots):
            return values
        if len(values) == len(self.free):
            given = iter(values)
            return [slot.value if slot.fixed else next(given) for slot in self.slots]
        raise InputError(f"it has {len(values)} inputs, but the model takes {self.describe()}.")

    def _named(self, call: Mapping[str, Any]) -> list[Any]:
        given = {_dotted(path): leaf for path, leaf in pytree.tree_leaves_with_path(dict(call))}
        values = []
        for slot in self.slots:
            # The last form is that of a model whose only argument is the dict itself.
            keys = [k for k in (slot.path, slot.name, slot.path.partition(".")[2]) if k in given]
            if keys:
                values.append(given[keys[0]])
            elif slot.path in call:
                values.append(call[slot.path])
            elif slot.fixed:
                values.append(slot.value)
            else:
                raise InputError(f"it has no input {slot.path!r}. {nearest(slot.path, given)}")
        return values

    def convert(self, values: Sequence[Any]) -> list[Any]:
        """The values with the model's dtypes, where that loses nothing but precision."""
        return [_convert(value, slot) for value, slot in zip(values, self.slots, strict=True)]

    def misfit(self, sample: Sample | Sequence[Any]) -> str | None:
        """Why the shapes of converted values do not fit the model, if they do not."""
        bound: dict[sympy.Symbol, int] = {}
        for value, slot in zip(sample, self.slots, strict=True):
            if slot.fixed:
                continue
            sizes = tuple(value.shape) if isinstance(value, Tensor) else (value,)
            if len(sizes) != len(slot.shape) or not all(
                self._bind(expression, size, bound)
                for expression, size in zip(slot.shape, sizes, strict=True)
            ):
                shape = f"has the shape {list(sizes)}" if slot.dtype else f"is {value}"
                return f"input {slot.path!r} {shape}, but the model takes {self.describe()}."
        return None

    def smallest(self, size: sympy.Expr) -> int:
        """The least that an axis may be, but never empty."""
        lows = {symbol: max(1, self._ranges[symbol].lower) for symbol in size.free_symbols}
        return int(size.subs(lows))

    def describe(self) -> str:
        shapes = [f"{s.path} {list(s.shape) if s.dtype else s.shape[0]}" for s in self.free]
        symbols = {x for slot in self.free for size in slot.shape for x in size.free_symbols}
        limits = [
            f"{self._ranges[x].lower} ≤ {x} ≤ {self._ranges[x].upper}".removesuffix(" ≤ int_oo")
            for x in sorted(symbols, key=str)
        ]
        return ", ".join(shapes) + (f", where {' and '.join(limits)}" if limits else "")

    def _bind(self, expression: sympy.Expr, size: Any, bound: dict[sympy.Symbol, int]) -> bool:
        if expression.is_number:
            return int(expression) == size
        for symbol in expression.free_symbols - bound.keys():
            # The dimensions of torch.export are `a * symbol + b`.
            offset = expression.subs(symbol, 0)
            bound[symbol] = (size - offset) // (expression.subs(symbol, 1) - offset)
            limits = self._ranges[symbol]
            # Tracing assumes sizes of at least 2, and torch itself lets 1 through all the same.
            if not (1 if limits.lower <= 2 else limits.lower) <= bound[symbol] <= limits.upper:
                return False
        return bool(expression.subs(bound) == size)


def as_tensor(value: Any) -> Tensor:
    """A tensor on the CPU from a tensor, an array, a number or lists of them."""
    if isinstance(value, Tensor):
        return value.detach().cpu()
    try:
        array = np.asarray(value)
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    except (TypeError, ValueError):
        kind = getattr(value, "dtype", type(value).__name__)
        raise InputError(f"expected a tensor or an array of numbers, not {kind}.") from None


def _convert(value: Any, slot: Slot) -> Any:
    if slot.dtype is None:
        if isinstance(value, Tensor | np.ndarray | np.generic) and np.prod(value.shape) == 1:
            value = value.item()
        if slot.fixed and (np.ndim(value) or value != slot.value):
            raise InputError(
                f"input {slot.path!r} is {value!r}, but the export fixed it at {slot.value!r}."
            )
        if not slot.fixed and not isinstance(value, int):
            raise InputError(f"input {slot.path!r} is {value!r}, but the model takes an integer.")
        return slot.value if slot.fixed else value
    try:
        given = as_tensor(value)
    except InputError as error:
        raise InputError(f"input {slot.path!r}: {error}") from None
    tensor = given.to(slot.dtype)
    problem = None
    if slot.dtype.is_floating_point or slot.dtype.is_complex:
        if given.dtype == torch.uint8:
            problem = "is uint8. Scale it to floats as the model was trained, and save those"
        elif given.isnan().any():
            problem = "holds NaN"
        # Minus infinity alone is how an additive attention mask is written.
        elif (tensor.isinf() & (given != -torch.inf)).any():
            problem = f"holds values that are infinite as {slot.dtype}"
    elif not torch.equal(tensor.to(given.dtype), given):
        problem = f"holds {given.dtype} values that do not fit the model's {slot.dtype}"
    if problem:
        raise InputError(f"input {slot.path!r} {problem}.")
    return tensor


def _slot(argument: Any, path: str, traced: Any) -> Slot:
    if isinstance(argument, ConstantArgument):
        return Slot(argument.name, path, fixed=True, value=argument.value)
    if isinstance(argument, TensorArgument):
        return Slot(argument.name, path, traced.dtype, tuple(map(_expression, traced.shape)))
    return Slot(argument.name, path, shape=(_expression(traced),))


def _expression(size: int | torch.SymInt) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def _parameters(program: ExportedProgram) -> dict[str, pytree.TreeSpec]:
    """The structure of each argument of the call, by its name, in the order of the flat inputs."""
    args, kwargs = program.call_spec.in_spec.children()
    signature = program.module_call_graph[0].signature
    names = (signature and signature.forward_arg_names) or []
    positional = [names[i] if i < len(names) else f"arg{i}" for i in range(args.num_children)]
    specs = [*args.children(), *kwargs.children()]
    return dict(zip([*positional, *kwargs.context], specs, strict=True))


def _paths(prefix: str, spec: pytree.TreeSpec) -> list[str]:
    if spec.is_leaf():
        return [prefix]
    keys = getattr(spec.context, "_fields", spec.context)
    if isinstance(keys, list) and keys and isinstance(keys[0], list):
        keys = keys[0]  # A dataclass lists the fields that it holds, then those that are None.
    if not isinstance(keys, list | tuple) or len(keys) != spec.num_children:
        keys = range(spec.num_children)
    children = zip(keys, spec.children(), strict=True)
    return [path for key, child in children for path in _paths(f"{prefix}.{key}", child)]


def _dotted(path: pytree.KeyPath) -> str:
    return ".".join(str(key).strip(".[]'") for key in path)
