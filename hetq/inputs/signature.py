"""What a program takes as its inputs, and whether a sample fits."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.fx import Node

from hetq.errors import InputError, nearest
from hetq.inputs.limits import MAX_UNPACKED_BYTES, check_bytes
from hetq.ir.stored import Sample
from hetq.upstream.pt2.lookup import field_names
from hetq.upstream.pt2.sizes import solve_axis
from hetq.upstream.torch_names import pytree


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
    vocabulary: int | None = None
    """How many rows the embedding that it indexes has."""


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
            _slot(argument, path, nodes[argument.name])
            for argument, path in zip(arguments, paths, strict=True)
        ]
        self.free = [slot for slot in self.slots if not slot.fixed]
        """The inputs that data must give."""

    def flatten(self, call: Any) -> list[Any]:
        """One value for each slot, from the inputs of a call in order, by name or already flat."""
        if isinstance(call, Mapping):
            return self._named(call)
        values = list(call) if isinstance(call, tuple | list) else [call]
        nested = any(isinstance(value, Mapping | tuple | list) for value in values)
        match values:
            case [tuple() as args, Mapping() as kwargs] if kwargs.keys() <= self._parameters.keys():
                return self._named({**dict(zip(self._parameters, args, strict=False)), **kwargs})
            case _ if nested and len(values) == len(self._parameters):
                # Dicts are matched by key, in any order. A tuple may stand for any container.
                return [
                    leaf
                    for name, value in zip(self._parameters, values, strict=True)
                    for leaf in self._argument(name, value)
                ]
        return self._in_order(values if not nested else pytree.tree_leaves(values), self.slots)

    def find(self, slot: Slot, keys: Container[str]) -> str | None:
        """The key that names an input: its path, its node, or its key in a dict argument."""
        names = slot.path, slot.name, slot.path.partition(".")[2]
        return next((name for name in names if name and name in keys), None)

    def _argument(self, name: str, value: Any) -> list[Any]:
        slots = [slot for slot in self.slots if slot.path.partition(".")[0] == name]
        if self._parameters[name].is_leaf():
            return [value]
        parts = pytree.tree_leaves(value, lambda part: isinstance(part, Mapping))
        if any(isinstance(part, Mapping) for part in parts):
            return self._named({name: value}, slots)
        return self._in_order(parts, slots)

    def _in_order(self, values: list[Any], slots: list[Slot]) -> list[Any]:
        if len(values) == len(slots):
            return values
        if len(values) != sum(not slot.fixed for slot in slots):
            raise InputError(f"it has {len(values)} inputs, but the model takes {self.describe()}.")
        given = iter(values)
        return [slot.value if slot.fixed else next(given) for slot in slots]

    def _named(self, call: Mapping[str, Any], slots: list[Slot] | None = None) -> list[Any]:
        given = dict(_parts(call))
        values = []
        for slot in self.slots if slots is None else slots:
            key = self.find(slot, given)
            if key is None and not slot.fixed:
                raise InputError(f"it has no input {slot.path!r}. {nearest(slot.path, given)}")
            values.append(slot.value if key is None else given[key])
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
        rest = expression.subs(bound)
        if rest.is_number:
            return int(rest) == size
        if len(rest.free_symbols) > 1 or not rest.is_polynomial() or sympy.degree(rest) != 1:
            return True  # Only running the model can tell.
        (symbol,) = rest.free_symbols
        value = bound[symbol] = solve_axis(rest, size)
        limits = self._ranges[symbol]
        # Tracing assumes sizes of at least 2, and torch itself lets 1 through all the same.
        least = 1 if limits.lower <= 2 else limits.lower
        return bool(least <= value <= limits.upper and rest.subs(bound) == size)


def as_tensor(value: Any) -> Tensor:
    """A tensor on the CPU from a tensor, an array, a number or lists of them."""
    if isinstance(value, Tensor):
        if value.is_meta or value.layout != torch.strided or value.is_quantized:
            raise InputError("expected a dense tensor with values.")
        check_bytes(value.numel() * value.element_size(), MAX_UNPACKED_BYTES, "it")
        return value.detach().cpu()
    try:
        array = np.asarray(value)
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    except (TypeError, ValueError, RuntimeError):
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
        elif given.is_complex() != tensor.is_complex():
            problem = f"is {given.dtype}, but the model takes {slot.dtype}"
        elif given.isnan().any():
            problem = "holds NaN. Repair or remove the sample"
        # Minus infinity alone is how an additive attention mask is written.
        elif (tensor.isinf() & (given != -torch.inf)).any():
            problem = f"holds values that are infinite as {slot.dtype}"
    elif not torch.equal(tensor.to(given.dtype), given):
        problem = f"holds {given.dtype} values that do not fit the model's {slot.dtype}"
    elif slot.vocabulary and (outside := (tensor < 0) | (tensor >= slot.vocabulary)).any():
        problem = (
            f"holds {int(tensor[outside][0])}, but its embedding has {slot.vocabulary} rows. "
            "Use the model's own tokenizer"
        )
    if problem:
        raise InputError(f"input {slot.path!r} {problem}.")
    return tensor


def _slot(argument: Any, path: str, node: Node) -> Slot:
    traced = node.meta.get("val")
    if isinstance(argument, ConstantArgument):
        return Slot(argument.name, path, fixed=True, value=argument.value)
    if isinstance(traced, Tensor):
        shape = tuple(map(_expression, traced.shape))
        vocabulary = min(_embedding_sizes(node), default=None)
        return Slot(argument.name, path, traced.dtype, shape, vocabulary=vocabulary)
    if isinstance(traced, int | torch.SymInt):
        return Slot(argument.name, path, shape=(_expression(traced),))
    raise InputError(
        f"The model's input {path!r} is a {type(traced).__name__}, which ExecuTorch cannot take. "
        "Pass it as a tensor, and export again."
    )


def _embedding_sizes(node: Node) -> Iterator[int]:
    aten = torch.ops.aten
    for user in node.users:
        if user.target in (aten.view.default, aten.reshape.default):
            yield from _embedding_sizes(user)
        elif user.target is aten.embedding.default and user.args[1] is node:
            rows = user.all_input_nodes[0].meta["val"].shape[0]
            if isinstance(rows, int):
                yield rows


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
    context = getattr(spec.context, "_fields", spec.context)
    keys = field_names(context, spec.num_children) or range(spec.num_children)
    children = zip(keys, spec.children(), strict=True)
    return [path for key, child in children for path in _paths(f"{prefix}.{key}", child)]


def _parts(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """All that is inside a container, at any depth, by dotted path."""
    if isinstance(value, Mapping):
        children = list(value.items())
    elif isinstance(value, tuple | list):
        children = list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    else:
        children = list(vars(value).items()) if is_dataclass(value) else []
    for key, child in children:
        yield f"{prefix}{key}", child
        yield from _parts(child, f"{prefix}{key}.")
