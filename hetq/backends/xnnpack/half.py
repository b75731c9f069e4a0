"""XNNPACK's float16 arithmetic on an Arm core that has it natively.

There a kernel starts from the bias, and rounds its sum to 16 bits after every product. On x86, and
in torch, the sum is kept in 32 bits and rounded once, which can be 30 dB more exact.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hetq.ir.interpret import Interpreter
from hetq.ir.program import Step

_ALL = slice(None)


class HalfSums(Interpreter):
    def call(self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if getattr(step.value, "dtype", None) == torch.float16:
            if step.base == "linear":
                return _product(args[0], args[1].t(), args[2] if len(args) > 2 else None)
            if step.base == "mm":
                return _product(args[0], args[1], None)
            if step.base == "addmm" and not kwargs:
                return _product(args[1], args[2], args[0])
            if step.base == "convolution":
                return _convolution(*args)
        return super().call(step, args, kwargs)


def _product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    sums = left.new_zeros((*left.shape[:-1], right.shape[1]))
    if bias is not None:
        sums += bias
    for column, row in zip(left.unsqueeze(-1).unbind(-2), right.contiguous(), strict=True):
        sums.addcmul_(column, row)  # rounds once, as a fused multiply-add does
    return sums


def _convolution(
    image: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    """Tap by tap, and within a tap channel by channel."""
    kernel = weight.shape[2:]
    stride, padding, dilation, output_padding = (
        list(each) * (len(kernel) // len(each))
        for each in (stride, padding, dilation, output_padding)
    )
    reach = [step * (size - 1) for step, size in zip(dilation, kernel, strict=True)]
    weight, pads = weight.unflatten(0, (groups, -1)), [(each, each) for each in padding]
    if transposed:
        # It is a plain convolution of the spread-out image with the mirrored kernel.
        image, stride = _spread(image, stride), [1] * len(kernel)
        weight = weight.transpose(1, 2).flip(list(range(3, weight.dim())))
        pads = [(r - p, r - p + o) for r, p, o in zip(reach, padding, output_padding, strict=True)]
    image = functional.pad(image, [side for pair in reversed(pads) for side in pair])
    spans = [size - far for size, far in zip(image.shape[2:], reach, strict=True)]
    sizes = [-(-span // step) for span, step in zip(spans, stride, strict=True)]
    sums = image.new_zeros((len(image), groups, weight.shape[1], torch.Size(sizes).numel()))
    if bias is not None:
        sums += bias.view(groups, -1, 1)
    for tap in product(*map(range, kernel)):
        axes = zip(tap, dilation, spans, stride, strict=True)
        cuts = [slice(at * apart, at * apart + span, step) for at, apart, span, step in axes]
        window = image[(_ALL, _ALL, *cuts)]
        planes = window.reshape(len(image), groups, -1, 1, sums.shape[-1]).unbind(2)
        for plane, factors in zip(planes, weight[(..., *tap, None)].unbind(2), strict=True):
            sums.addcmul_(plane, factors)
    return sums.view(len(image), -1, *sizes)


def _spread(image: Tensor, stride: Sequence[int]) -> Tensor:
    sizes = ((size - 1) * step + 1 for size, step in zip(image.shape[2:], stride, strict=True))
    spread = image.new_zeros((*image.shape[:2], *sizes))
    spread[(_ALL, _ALL, *(slice(None, None, step) for step in stride))] = image
    return spread
