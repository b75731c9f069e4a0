"""Makes a transformers model take tokens and a position, with a cache behind its attention.

    model(input_ids).logits[:, -1]  ->  model(tokens, input_pos)

Each module keeps its path and its weights. Only the attention layers get another `forward`.
"""

from dataclasses import dataclass, field
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn


@dataclass
class _Call:
    """What all layers share in one call."""

    context: int
    start: Any = None
    positions: Any = None
    masks: dict[int, Tensor] = field(default_factory=dict)
    angles: dict[int, list[Tensor]] = field(default_factory=dict)

    def attend(self, layer: Any, slot: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        operands = query, key, value, self.start, slot, self.context, float(layer.scaling)
        result = torch.ops.hetq.cached_attention(*operands, self._mask(layer))
        return result.reshape(1, -1, query.shape[2] * query.shape[3])

    def _mask(self, layer: Any) -> Tensor | None:
        """For a layer that sees only the latest tokens."""
        window = getattr(layer, "sliding_window", getattr(layer.config, "sliding_window", None))
        if not window or window >= self.context:
            return None
        if window not in self.masks:
            age = self.positions[:, None] - torch.arange(self.context)
            self.masks[window] = torch.where((age >= 0) & (age < window), 0.0, -torch.inf)
        return self.masks[window]


def make_stepping(model: Any, context: int) -> bool:
    """Changes the model in place. False if it has no attention layer of a known kind."""
    from transformers import AttentionInterface

    call, forward = _Call(context), model.forward
    _with_linear_layers(model)
    layers = [
        each for each in model.modules() if hasattr(each, "q_proj") or hasattr(each, "c_attn")
    ]
    for slot, layer in enumerate(layers):
        if hasattr(layer, "c_attn") and hasattr(layer, "split_size"):
            layer.forward = partial(_gpt2, layer, call, slot)
        elif all(
            hasattr(layer, name) for name in ("k_proj", "v_proj", "o_proj", "head_dim", "scaling")
        ):
            layer.forward = partial(_rotary, layer, call, slot, _quarter_turn(layer.head_dim))
        else:
            return False

    def step(self: Any, tokens: Tensor, input_pos: Tensor) -> Tensor:
        call.start, call.masks, call.angles = input_pos, {}, {}
        call.positions = input_pos + torch.arange(tokens.shape[1])
        logits = forward(
            tokens, position_ids=call.positions[None], use_cache=False, logits_to_keep=1
        ).logits
        return logits.reshape(-1, logits.shape[-1])

    # transformers makes no mask for an attention that has none registered.
    AttentionInterface.register("hetq", None)
    model.set_attn_implementation("hetq")
    model.forward = MethodType(step, model)
    return bool(layers)


def _rotary(
    layer: Any, call: _Call, slot: int, turn: Tensor, hidden_states: Tensor, **given: Any
) -> tuple[Tensor, None]:
    """The tokens stay before the heads, as the kernel takes them, so nothing is transposed."""
    depth = layer.head_dim
    if (kind := id((angles := given["position_embeddings"])[0])) not in call.angles:
        call.angles[kind] = [part.reshape(1, -1, 1, depth) for part in angles]
    cos, sin = call.angles[kind]

    def heads(name: str) -> Tensor:
        flat = getattr(layer, f"{name}_proj")(hidden_states)
        split = flat.reshape(1, -1, flat.shape[-1] // depth, depth)
        return norm(split) if (norm := getattr(layer, f"{name}_norm", None)) else split

    def rotated(split: Tensor) -> Tensor:
        turned = torch.bmm(split.reshape(1, -1, depth), turn)
        return split * cos + turned.reshape(1, -1, *split.shape[2:]) * sin

    query, key = rotated(heads("q")), rotated(heads("k"))
    return layer.o_proj(call.attend(layer, slot, query, key, heads("v"))), None


def _quarter_turn(depth: int) -> Tensor:
    """The matrix for `(a, b) -> (-b, a)`. Slices of a dynamic length would leave the delegate."""
    first, second = torch.eye(depth).chunk(2, 1)
    return torch.cat([-second, first], 1)[None] + 0.0


def _gpt2(
    layer: Any, call: _Call, slot: int, hidden_states: Tensor, **_: Any
) -> tuple[Tensor, None]:
    parts = layer.c_attn(hidden_states).split(layer.split_size, 2)
    heads = (part.reshape(1, -1, layer.num_heads, layer.head_dim) for part in parts)
    return layer.c_proj(call.attend(layer, slot, *heads)), None


def _with_linear_layers(model: Any) -> None:
    """GPT-2's `Conv1D` is a linear layer with its weight transposed, which no quantizer knows."""
    from transformers.pytorch_utils import Conv1D

    for path, old in list(model.named_modules()):
        if isinstance(old, Conv1D):
            new = nn.Linear(old.nx, old.nf, device="meta")
            new.weight, new.bias = nn.Parameter(old.weight.T.contiguous(), False), old.bias
            model.set_submodule(path, new)
