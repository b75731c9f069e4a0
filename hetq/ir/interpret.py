"""Running a program on real tensors, step by step."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from hetq.ir import ops
from hetq.ir.language import ATTENTION, Caches, attend
from hetq.ir.program import DELEGATE, Program, Ref, Step, Weight
from hetq.ir.tensors import Contents
from hetq.jobs.blobs import release_pages
from hetq.trees import leaves, map_leaves

_MOST_READ = 640 << 20
"""Bytes of weights in one run, after which their pages are given back."""


class Interpreter:
    """Runs each step eagerly and frees each value after its last use. Override `call` to watch."""

    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self._caches: Caches = {}

    @torch.no_grad()
    def run(self, program: Program, inputs: Sequence[Any]) -> tuple[Any, ...]:
        values, self._read = dict(zip(program.inputs, inputs, strict=True)), 0

        def argument(leaf: Ref | Weight | Program) -> Any:
            if isinstance(leaf, Ref):
                return values[leaf.name]
            if isinstance(leaf, Weight):
                self._read += (weight := self.contents[leaf.key]).nbytes
                return weight
            return lambda *operands: Interpreter(self.contents).run(leaf, operands)

        for step in program.steps:
            if self._read > _MOST_READ:
                self._read = 0
                release_pages()
            args, kwargs = map_leaves((step.args, step.kwargs), (Ref, Weight, Program), argument)
            values[step.name] = self.call(step, args, kwargs)
            for name in step.reads:
                if program.users[name][-1] is step and name not in program.returned:
                    del values[name]
        return tuple(map_leaves(program.outputs, (Ref, Weight), argument))

    def call(self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if step.op == DELEGATE:  # simulated, by the ops that it was compiled from
            return self.run(args[0].body, args[1:])
        if step.base == ATTENTION:
            return attend(self._caches, *args, **kwargs)
        return (EAGER.get(step.op) or ops.resolve(step.op))(*args, **kwargs)


class Watcher(Interpreter):
    """Shows each step's value to `watch`."""

    def __init__(self, contents: Contents, watch: Callable[[Step, Any], None]) -> None:
        super().__init__(contents)
        self._watch = watch

    def call(self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        value = super().call(step, args, kwargs)
        self._watch(step, value)
        return value


def _while_loop(test: Any, body: Any, carried: Sequence[Any], extra: Sequence[Any]) -> Any:
    while next(leaves(test(*carried, *extra))):
        carried = body(*carried, *extra)
    return tuple(carried)


def _dequantize_affine(
    codes: Any, block: Any, scale: Any, zero: Any, *rest: Any, **more: Any
) -> Any:
    """torchao's own takes three times a weight's memory, and as many passes over it."""
    plain = {*rest[3:], more.get("output_dtype", scale.dtype), scale.dtype} == {torch.float32}
    if not (
        plain
        and codes.dtype == torch.int8
        and codes.dim() == 2
        and block[0] == 1
        and zero is not None
    ):
        return ops.resolve(_AFFINE)(codes, block, scale, zero, *rest, **more)
    blocks = codes.float().reshape(-1, block[1])
    return blocks.sub_(zero.reshape(-1, 1)).mul_(scale.reshape(-1, 1)).view(codes.shape)


def _dequantize_per_channel(
    codes: Any, scales: Any, zeros: Any, axis: int, *_: Any, out_dtype: Any = None
) -> Any:
    """torch's own widens the whole weight to 64 bits, twice."""
    shape = [-1 if n == axis % codes.dim() else 1 for n in range(codes.dim())]
    values = codes.to(torch.float32, copy=True)
    if zeros is not None and zeros.any():
        values.sub_(zeros.view(shape))
    return values.mul_(scales.view(shape).float()).to(out_dtype or torch.float32)


def _quantize_per_tensor(values: Any, scale: float, zero: int, low: int, high: int, to: Any) -> Any:
    """As torch's own, but in place, since making a large tensor takes longer than filling it."""
    return (values.float() * (1.0 / scale)).round_().add_(zero).clamp_(low, high).to(to)


def _dequantize_per_tensor(
    codes: Any, scale: float, zero: int, *_: Any, out_dtype: Any = None
) -> Any:
    return codes.to(out_dtype or torch.float32, copy=True).sub_(zero).mul_(scale)


_QUICKER: dict[str, Callable[..., Any]] = {
    "quantized_decomposed.dequantize_per_channel.default": _dequantize_per_channel,
    "quantized_decomposed.dequantize_per_tensor.default": _dequantize_per_tensor,
    "quantized_decomposed.quantize_per_tensor.default": _quantize_per_tensor,
}
_AFFINE = "torchao.dequantize_affine.default"
EAGER: dict[str, Callable[..., Any]] = {
    # A tensor that crossed a boundary is contiguous, so strides may differ from those traced.
    "aten.view.default": torch.reshape,
    "aten._unsafe_view.default": torch.reshape,
    _AFFINE: _dequantize_affine,
    f"edge.{_AFFINE}": _dequantize_affine,
    **{dialect + op: quicker for op, quicker in _QUICKER.items() for dialect in ("", "edge.")},
    "higher_order.cond": lambda test, yes, no, operands: (yes if test else no)(*operands),
    "higher_order.while_loop": _while_loop,
}
