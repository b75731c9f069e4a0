"""What sets a causal language model apart: attention that remembers, and how it is called."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

PREFILL, DECODE = "prefill", "decode"
ATTENTION = "cached_attention"
"""hetq's one operator. Its keys and values are no part of the graph: whoever runs it keeps them,
under the number `slot`. So the model can be cut anywhere, and no region carries a cache."""

Caches = dict[int, tuple[Tensor, Tensor]]


def attend(
    caches: Caches,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    position: Tensor,
    slot: int,
    context: int,
    scale: float,
    mask: Tensor | None = None,
) -> Tensor:
    """Tensors are [1, tokens, heads, depth]. `mask` is [tokens, context], or else it is causal."""
    start = int(position)
    end = start + query.shape[1]
    if end > context:
        raise ValueError(f"position {end} is past the context of {context}")
    seen = []
    for new, old in zip((key, value), caches.get(slot, (key[:, :0], value[:, :0])), strict=True):
        kept = old[:, :start]
        seen.append(
            torch.cat([functional.pad(kept, (0, 0, 0, 0, 0, start - kept.shape[1])), new], 1)
        )
    caches[slot] = seen[0], seen[1]
    mask = torch.ones(end - start, end).tril(start).bool() if mask is None else mask[:, :end]
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, *seen))
    result = functional.scaled_dot_product_attention(
        query, key, value, mask, scale=scale, enable_gqa=True
    )
    return result.transpose(1, 2).contiguous()


_library = torch.library.Library("hetq", "FRAGMENT")
_library.define(
    f"{ATTENTION}(Tensor query, Tensor key, Tensor value, Tensor position, int slot, int context, "
    "float scale, Tensor? mask=None) -> Tensor"
)
_library.impl(ATTENTION, lambda *operands: attend({}, *operands), "CPU")
_library.impl(ATTENTION, lambda query, *rest: query.new_empty(query.shape), "Meta")


@dataclass(frozen=True)
class Language:
    """A call takes tokens [1, n] and the first's position [1], and gives the last's logits."""

    context: int
    last: str = ""
    """The step that picks the last token for the head."""

    @property
    def longest(self) -> int:
        """The most tokens in one call. A runtime reserves memory for that many."""
        return min(self.context, 512)

    @property
    def chunk(self) -> int:
        """The tokens in each call of `prefill`. Whole chunks fill the context exactly."""
        return math.gcd(self.context, 64)

    def calls(self, tokens: Sequence[int], start: int, apart: bool) -> Iterator[tuple[Any, ...]]:
        """Those that take in tokens. The last gives the logits for what follows them.

        A chunk is padded at its end. No token sees the padding, and later ones overwrite it.
        """

        def inputs(some: Sequence[int], offset: int) -> tuple[Tensor, Tensor]:
            return torch.tensor([some]), torch.tensor([start + offset])

        if not apart:
            for at in range(0, len(tokens), self.longest):
                yield inputs(tokens[at : at + self.longest], at)
            return
        for at in range(0, len(tokens) - 1, self.chunk):
            some = tokens[at : at + self.chunk]
            yield PREFILL, *inputs([*some, *[some[-1]] * (self.chunk - len(some))], at)
        yield DECODE, *inputs(tokens[-1:], len(tokens) - 1)
