"""FX writes and compiles a graph's Python code after each pass, although it is seldom run."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch import fx
from torch.fx.graph import _PyTreeCodeGen

from hetq.upstream.patching import wrapped

_recompile = fx.GraphModule.recompile
_GENERATED = ("forward", "_code", "_lineno_map", "_prologue_start")


class _OnDemand:
    """Stands on a module's own class for something that recompiling sets."""

    def __init__(self, module: fx.GraphModule, name: str) -> None:
        self._module, self._name = module, name

    def __get__(self, instance: Any, owner: type) -> Any:
        for name in _GENERATED:
            delattr(type(self._module), name)
        _recompile(self._module)
        return getattr(self._module if instance is not None else owner, self._name)


def _later(original: Callable[..., Any], module: fx.GraphModule) -> Any:
    if (
        type(module).__name__ == "_LazyGraphModule"
        or "GraphModuleImpl" not in type(module).__qualname__
    ):
        return original(module)
    if isinstance(codegen := module.graph._codegen, _PyTreeCodeGen):
        module._in_spec = codegen.pytree_info.in_spec
        module._out_spec = codegen.pytree_info.out_spec
    for name in _GENERATED:
        vars(module).pop(name, None)
        setattr(type(module), name, _OnDemand(module, name))
    return None


def patches() -> Iterator[AbstractContextManager[None]]:
    yield wrapped(fx.GraphModule, "recompile", _later)
