"""Private names of torch, torchao and ExecuTorch that adapters and exports need."""

from collections.abc import Iterable, Mapping
from typing import Any

from executorch.exir import EdgeCompileConfig
from executorch.exir._serialize._named_data_store import NamedDataStore
from torch import fx
from torch.utils import _pytree
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation


def unverified(preserve_ops: Iterable[Any] = ()) -> EdgeCompileConfig:
    """The verifier would stop at the first op outside core ATen."""
    return EdgeCompileConfig(preserve_ops=list(preserve_ops), _check_ir_validity=False)


def final_annotation(inputs: Mapping[fx.Node, Any], output: Any) -> QuantizationAnnotation:
    """One that other quantizers leave alone."""
    return QuantizationAnnotation(dict(inputs), output, _annotated=True)


def named_data(entries: Iterable[tuple[str, bytes, int]]) -> Any:
    """What a delegate stores beside its code, from each entry's name, bytes and alignment."""
    store = NamedDataStore()
    for entry in entries:
        store.add_named_data(*entry)
    return store.get_named_data_store_output()


def load_trees(trees: Iterable[str]) -> tuple[Any, ...]:
    """How a program's inputs and outputs nest, from their serialized form."""
    return tuple(map(_pytree.treespec_loads, trees))
