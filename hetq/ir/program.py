"""A program: a list of steps that name their inputs. ATen and Edge graphs both take this form."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from hetq.graph.model import ModuleCall, QParams
from hetq.trees import leaves, map_leaves

# A saved program is described before either is imported.
if TYPE_CHECKING:
    import sympy
    import torch

GETITEM = "operator.getitem"
DELEGATE = "higher_order.executorch_call_delegate"
ALLOC = "memory.alloc"
"""Makes a kernel's scratch buffer."""
BUILT_IN = frozenset(
    {"aten", "prims", "quantized_decomposed", "torchao", "torchvision", "higher_order", "hetq"}
    | {"operator", "math", "torch", "builtins", "memory", "edge"}
)
"""What an operator's name begins with, unless it is from a library of the user's."""


@dataclass(frozen=True, slots=True)
class Ref:
    """An argument that is an input's or a step's value."""

    name: str


@dataclass(frozen=True, slots=True)
class Symbol:
    """A dynamic size. One that depends on the data has no example."""

    low: Any
    high: Any
    example: int | None


@dataclass(frozen=True, slots=True)
class Spec:
    """The type of a tensor."""

    dtype: torch.dtype
    shape: tuple[int | sympy.Expr, ...]
    channels_last: bool = False


@dataclass(frozen=True, slots=True)
class Weight:
    """An argument that is a constant tensor. Its contents are kept apart, under `key`."""

    key: str
    name: str
    spec: Spec
    parameter: bool = False
    """Or else a buffer. Some passes look for a tensor only among the kind that they expect."""


@dataclass(frozen=True, slots=True)
class Kernels:
    """What a backend with no delegate made of some ops. Importing `library` registers them."""

    program: Program
    library: str


@dataclass(frozen=True, slots=True)
class Compiled:
    """The first argument of a delegate call. Its bytes are kept apart, under `key`."""

    key: str
    body: Program
    nbytes: int
    rescales: tuple[Any, ...] = ()
    estimate: Any = None
    kernels: Kernels | None = None
    """If set, there are no bytes: these take the call's place in the `.pte`."""


@dataclass(frozen=True)
class Step:
    name: str
    op: str
    """Such as `aten.add.Tensor`, or `edge.aten.add.Tensor` in the Edge dialect."""
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    value: Any
    """A `Spec`, a sympy expression for a dynamic scalar, a constant, or a tuple of these."""
    origin: str | None = None
    """The node of the user's graph that this step is part of."""
    scope: tuple[ModuleCall, ...] = ()
    source: str | None = None
    qparams: QParams | None = None
    custom: Mapping[str, Any] | None = None
    """The node's `custom` metadata, in which a quantizer may leave word for its partitioner."""
    parameters: tuple[str, ...] = ()
    """From the operator's schema, which only a process that has imported the operator has."""

    @property
    def arguments(self) -> dict[str, Any]:
        """By name, or else by position."""
        names = self.parameters or map(str, range(len(self.args)))
        return {**dict(zip(names, self.args, strict=False)), **self.kwargs}

    @cached_property
    def reads(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(ref.name for ref in self.find(Ref)))

    @cached_property
    def base(self) -> str:
        """The operator's bare name: `add` for `edge.aten.add.Tensor`.

        A custom one keeps its namespace, as `mine.softmax` need be nothing like ATen's.
        """
        parts = self.op.removeprefix("edge.").split(".")
        if self.op.partition(".")[0] not in BUILT_IN:
            return ".".join(parts[:2])
        return parts[1] if len(parts) > 1 else parts[0]

    def find(self, kind: type) -> Iterator[Any]:
        return (leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, kind))

    def mapped(self, kind: Any, change: Callable[[Any], Any]) -> Step:
        args, kwargs = map_leaves((self.args, self.kwargs), kind, change)
        return replace(self, args=args, kwargs=kwargs)


@dataclass(frozen=True)
class Program:
    inputs: Mapping[str, Any]
    steps: tuple[Step, ...]
    outputs: tuple[Any, ...]
    symbols: Mapping[sympy.Symbol, Symbol] = field(default_factory=dict)

    @cached_property
    def by_name(self) -> Mapping[str, Step]:
        return {step.name: step for step in self.steps}

    @cached_property
    def values(self) -> Mapping[str, Any]:
        return {**self.inputs, **{step.name: step.value for step in self.steps}}

    @cached_property
    def users(self) -> Mapping[str, list[Step]]:
        users: dict[str, list[Step]] = {name: [] for name in self.values}
        for step in self.steps:
            for name in step.reads:
                users[name].append(step)
        return users

    @cached_property
    def returned(self) -> tuple[str, ...]:
        """The names among the outputs."""
        return tuple(dict.fromkeys(out.name for out in self.outputs if isinstance(out, Ref)))

    def operators(self) -> Iterator[str]:
        """Of each step, and of those in the bodies of control flow."""
        for step in self.steps:
            yield step.op
            for body in step.find(Program):
                yield from body.operators()

    def extract(self, names: Collection[str]) -> Program:
        """These steps alone. They return whatever the rest of the program reads from them."""
        chosen = set(names)
        steps = tuple(step for step in self.steps if step.name in chosen)
        inputs = {n: self.values[n] for step in steps for n in step.reads if n not in chosen}
        outputs = tuple(
            Ref(step.name)
            for step in steps
            if step.name in self.returned
            or any(user.name not in chosen for user in self.users[step.name])
        )
        return Program(inputs, steps, outputs, self.symbols)

    def returning(self, outputs: Iterable[Any]) -> Program:
        """The program with other outputs, and only the steps that they need."""
        outputs = tuple(outputs)
        needed = {out.name for out in outputs if isinstance(out, Ref)}
        for step in reversed(self.steps):
            if step.name in needed:
                needed.update(step.reads)
        steps = tuple(step for step in self.steps if step.name in needed)
        return replace(self, steps=steps, outputs=outputs)

    def with_inputs(self, names: Sequence[str]) -> Program:
        """The program with its inputs renamed, and any step that had one of the new names."""
        new = {step.name: f"{step.name}_step" for step in self.steps if step.name in names}
        new |= dict(zip(self.inputs, names, strict=True))
        return self.renamed(lambda name: new.get(name, name))

    def renamed(self, new: Callable[[str], str]) -> Program:
        """The program with another name for each input and step."""

        def ref(old: Ref) -> Ref:
            return Ref(new(old.name))

        steps = tuple(replace(step.mapped(Ref, ref), name=new(step.name)) for step in self.steps)
        inputs = {new(name): value for name, value in self.inputs.items()}
        return Program(inputs, steps, map_leaves(self.outputs, Ref, ref), self.symbols)

    def size(self, extent: int | sympy.Expr) -> int:
        """A size at the example's shapes. A size that depends on the data counts as 1."""
        if isinstance(extent, int):
            return extent
        import sympy

        examples = {
            s: self.symbols[s].example if s in self.symbols else 1 for s in extent.free_symbols
        }
        return int(extent.xreplace({s: sympy.Integer(n or 1) for s, n in examples.items()}))

    def numel(self, spec: Spec) -> int:
        return math.prod(map(self.size, spec.shape))

    def nbytes(self, value: Any) -> int:
        specs = (leaf for leaf in leaves(value) if isinstance(leaf, Spec))
        return sum(self.numel(spec) * spec.dtype.itemsize for spec in specs)


def layer_weight(step: Step) -> Weight | None:
    """The weight of a linear layer or a plain convolution, if it is a constant."""
    if step.base not in ("linear", "conv1d", "conv2d"):
        return None
    source, weight = step.args[:2]
    fits = isinstance(source, Ref) and isinstance(weight, Weight) and len(weight.spec.shape) > 1
    return weight if fits else None


def is_float(value: Any) -> bool:
    return isinstance(value, Spec) and value.dtype.is_floating_point
