"""Upstream's global caches that hold on to graphs, and so to weights and compiled code."""

from itertools import islice

from executorch.exir.backend.utils import is_same_node
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.ao.quantization.fx.utils import assert_and_get_unique_device
from torchao.utils import _assert_and_get_unique_device

_checked = 0


def forget_graphs() -> None:
    """For a process that lowers one region after another. What it knows of ops is kept."""
    global _checked
    is_same_node.cache_clear()
    assert_and_get_unique_device.cache_clear()
    _assert_and_get_unique_device.cache_clear()
    types = FakeTensorMode.cache
    for key in list(islice(types, _checked if _checked <= len(types) else 0, None)):
        if any(isinstance(part, nn.Module) for part in key.key):
            del types[key]
    _checked = len(types)
