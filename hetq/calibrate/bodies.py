"""Quantizing the bodies of `cond` and `while_loop`, which torchao leaves to its caller."""

from collections.abc import Collection, Iterator
from typing import Any

from torch import fx
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from hetq.ir.origin import origin_of


def _bodies(module: fx.GraphModule, spared: Collection[str]) -> Iterator[str]:
    for node in module.graph.find_nodes(op="get_attr"):
        is_body = isinstance(getattr(module, node.target, None), fx.GraphModule)
        if is_body and all(origin_of(user) not in spared for user in node.users):
            yield node.target


def prepare_bodies(prepared: fx.GraphModule, quantizer: Any, spared: Collection[str]) -> list[str]:
    """Puts observers in each body. Returns the bodies' paths, innermost first."""
    paths = []
    for name in _bodies(prepared, spared):
        body = prepare_pt2e(prepared.get_submodule(name), quantizer)
        prepared.set_submodule(name, body, strict=True)
        paths += [*(f"{name}.{inner}" for inner in prepare_bodies(body, quantizer, spared)), name]
    return paths


def has_observed_bodies(prepared: fx.GraphModule) -> bool:
    """No statistics are kept of a body's tensors, so its observers must see every sample."""
    bodies = (prepared.get_submodule(name) for name in _bodies(prepared, ()))
    return any(body.graph.find_nodes(op="call_module") for body in bodies)  # type: ignore[union-attr,operator]


def convert_with_bodies(prepared: fx.GraphModule, paths: list[str], fold: bool) -> fx.GraphModule:
    for path in paths:
        prepared.set_submodule(path, convert_pt2e(prepared.get_submodule(path)), strict=True)
    return convert_pt2e(prepared, fold_quantize=fold)
