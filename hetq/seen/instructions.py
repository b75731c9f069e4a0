"""The instructions of one method of a `.pte`, as a flat graph with its delegates opened."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from hetq.backends.stock import Unpacked
from hetq.graph.model import Graph, Node, NodeKind, QParams, Tensor
from hetq.inputs.limits import check_ops
from hetq.ir import ops
from hetq.seen.values import Call
from hetq.upstream.formats.flatbuffer import Table

_DTYPES = {
    "BYTE": ("uint8", 8),
    "CHAR": ("int8", 8),
    "SHORT": ("int16", 16),
    "INT": ("int32", 32),
    "LONG": ("int64", 64),
    "HALF": ("float16", 16),
    "FLOAT": ("float32", 32),
    "DOUBLE": ("float64", 64),
    "BFLOAT16": ("bfloat16", 16),
    **{f"UINT{bits}": (f"uint{bits}", bits) for bits in (16, 32, 64)},
}
_LISTS = "TensorList", "OptionalTensorList", "IntList"
"""Their items are the numbers of other values."""


def tensor_of(name: str, value: Table) -> Tensor:
    label = value.scalar_type
    dtype, bits = _DTYPES.get(label, (label.lower(), 8))
    return Tensor.of(name, dtype, value.sizes, bits)


def _stored(value: Table) -> Any:
    extra = value.extra_tensor_info
    return value.data_buffer_idx or (extra and extra.location == "EXTERNAL")


class Instructions:
    """`opened` gives the id of a delegate, by its index, and its ops if they can be read."""

    def __init__(self, method: Table, opened: Callable[[int], tuple[str, Unpacked | None]]) -> None:
        self.values: list[Table] = [each.val for each in method.values]
        self.calls: dict[int, Call] = {}
        self.delegates: list[int] = []
        """The index of the delegate of each call of one."""
        self._nodes: list[Node] = []
        self._makers: dict[int, str] = {}
        self._places: dict[tuple[int, ...], int] = {}
        """The value that was last written to each place in the arena."""
        self._read: set[int] = set()
        operators = [f"{op.name}.{op.overload}".rstrip(".") for op in method.operators]
        for position, number in enumerate(method.inputs):
            self._add(Node(f"input_{position}", "input"), [number])
        steps = [each.instr_args for chain in method.chains for each in chain.instructions]
        check_ops(len(steps), f"The method {method.name}")
        self.branches = any(step.kind == "JumpFalseCall" for step in steps)
        for at, step in enumerate(steps):
            first, kernel = len(self._nodes), None
            if step.kind == "KernelCall":
                kernel = self._kernel(at, operators[step.op_index], step.args)
            elif step.kind == "DelegateCall":
                self._delegate(step.args, *opened(step.delegate_index))
                self.delegates.append(step.delegate_index)
            else:
                if step.kind == "MoveCall" and (maker := self._maker(step.move_from)):
                    self._makers[step.move_to] = maker
                continue
            self.calls[at] = Call(kernel, tuple(node.name for node in self._nodes[first:]))
            check_ops(len(self._nodes), f"The method {method.name}")
        for position, number in enumerate(method.outputs):
            name = f"output_{position}"
            results = self._tensors(name, [number])
            self._nodes.append(
                Node(name, "output", "", self._reads([number]), results, origin=name)
            )
        self.graph = Graph(self._nodes)

    def literal(self, number: int) -> Any:
        value = self.values[number]
        if value.kind == "IntList":
            return [getattr(self.values[item], "int_val", None) for item in value.items]
        if value.kind in ("Tensor", "Null", *_LISTS):
            return None
        return value.fields()[0][1]

    def _kernel(self, at: int, operator: str, args: Sequence[int]) -> str:
        """The last argument is what it returns, and repeats those that it writes to."""
        kernel = operator.partition("::")[2].partition(".")[0]
        results = list(self._flat(args[-1:]))
        operands = [n for n in self._flat(args[:-1]) if n not in results or n in self._makers]
        literals = ((position, self.literal(n)) for position, n in enumerate(args[:-1]))
        kind: NodeKind = "op"
        if kernel in ops.QDQ:
            kind = "quantize" if kernel in ops.QUANTIZE else "dequantize"
        node = Node(
            f"{kernel.lstrip('_')}_{at}",
            kind,
            operator.replace("::", ".") + ".default" * ("." not in operator),
            self._reads(operands),
            weights=self._weights(operands),
            arguments=tuple((f"arg {n}", str(each)) for n, each in literals if each is not None),
            macs=self._macs(kernel, args) if kernel in ops.HEAVY else 0,
            qparams=self._qparams(kind, args) if kernel.endswith("quantize_per_tensor") else None,
        )
        self._add(node, results)
        return kernel

    def _macs(self, kernel: str, args: Sequence[int]) -> int:
        first, second = (getattr(self.values[n], "sizes", ()) for n in args[:2])
        each = (second if kernel == "addmm" else first)[-1:]
        summed = each if kernel in ops.MATMULS else second[1:]
        return sum(t.numel for t in self._tensors("", args[-1:])) * math.prod(summed[:8])

    def _qparams(self, kind: NodeKind, args: Sequence[int]) -> QParams:
        [integers] = self._tensors("", args[-1:] if kind == "quantize" else args[:1])
        scale, zero, low, high = map(self.literal, args[1:5])
        scales, zeros = ((), ()) if scale is None else ((float(scale),), (int(zero),))
        return QParams(integers.dtype, scales, zeros, int(low), int(high))

    def _delegate(self, args: Sequence[int], backend: str, inside: Unpacked | None) -> None:
        index = len(self.delegates)
        prefix = f"d{index + 1}_"
        if inside is None:
            first = len(args) - 1
            while first > 1 and self._is_result(args[first - 1]):
                first -= 1
            operands = args[:first]
            node = Node(f"{prefix}call", "op", backend, self._reads(operands), delegate=index)
            self._add(replace(node, weights=self._weights(operands)), args[first:])
            return
        names: dict[str, tuple[str, ...]] = {}
        for node in inside.graph.nodes.values():
            if node.kind == "input":
                names[node.name] = self._reads([args[int(node.name)]])
                continue
            reads = tuple(dict.fromkeys(real for name in node.inputs for real in names[name]))
            if node.kind != "output":
                names[node.name] = (name := prefix + node.name,)
                weights = tuple(replace(each, name=prefix + each.name) for each in node.weights)
                own: dict[str, Any] = {"name": name, "origin": name, "weights": weights}
                self._nodes.append(replace(node, inputs=reads, delegate=index, **own))
            elif reads:
                self._write(args[int(node.name)], reads[0])

    def _is_result(self, number: int) -> bool:
        """A call does not say where its inputs end. A view of what is yet unread is one of them."""
        value = self.values[number]
        if number in self._makers or value.kind != "Tensor" or _stored(value):
            return False
        earlier = self._places.get(_place(value))
        return earlier is None or earlier in self._read

    def _add(self, node: Node, results: Sequence[int]) -> None:
        outputs = self._tensors(node.name, results)
        self._nodes.append(replace(node, outputs=outputs, origin=node.name))
        for number in results:
            self._write(number, node.name)

    def _write(self, number: int, maker: str) -> None:
        self._makers[number] = maker
        if place := _place(self.values[number]):
            self._places[place] = number

    def _maker(self, number: int) -> str | None:
        """A view of a static tensor has no instruction. It is another value in the same place."""
        if number not in self._makers:
            number = self._places.get(_place(self.values[number]), number)
        self._read.add(number)
        return self._makers.get(number)

    def _reads(self, numbers: Iterable[int]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, map(self._maker, numbers))))

    def _weights(self, numbers: Iterable[int]) -> tuple[Tensor, ...]:
        """With the buffers that hold state."""
        return tuple(
            tensor_of(_name(number, value), value)
            for number in numbers
            if (value := self.values[number]).kind == "Tensor" and not self._maker(number)
        )

    def _tensors(self, name: str, numbers: Iterable[int]) -> tuple[Tensor, ...]:
        values = (self.values[number] for number in numbers)
        return tuple(tensor_of(name, value) for value in values if value.kind == "Tensor")

    def _flat(self, numbers: Iterable[int]) -> Iterator[int]:
        for number in numbers:
            value = self.values[number]
            yield from (n for n in value.items if n >= 0) if value.kind in _LISTS else [number]


def _place(value: Table) -> tuple[int, ...]:
    held = value.allocation_info if value.kind == "Tensor" else None
    return (held.memory_id, held.memory_offset_high, held.memory_offset_low) if held else ()


def _name(number: int, value: Table) -> str:
    extra = value.extra_tensor_info
    if extra and extra.fully_qualified_name:
        return str(extra.fully_qualified_name)
    return f"state_{number}" if value.allocation_info else f"constant_{value.data_buffer_idx}"
