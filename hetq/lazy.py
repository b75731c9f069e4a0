"""What is slow to import or to make, put off until it is asked for."""

import sys
import threading
from collections.abc import Callable, Mapping
from functools import cached_property
from importlib import import_module
from importlib.util import LazyLoader, find_spec, module_from_spec
from typing import TYPE_CHECKING, Any


def lazy_names(package: str, modules: Mapping[str, str]) -> Callable[[str], Any]:
    """A module's `__getattr__`. `modules` says where each name is."""

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(modules[name]), name)

    return find


def put_off(name: str) -> None:
    """Importing this module will not run it. The first use of one of its names will."""
    spec: Any = find_spec(name)
    spec.loader = LazyLoader(spec.loader)
    sys.modules[name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    package, _, own = name.rpartition(".")
    setattr(sys.modules[package], own, module)


if TYPE_CHECKING:
    once = cached_property
else:

    class once(cached_property):
        """Made by one thread while the others wait, which `cached_property` does not promise."""

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            if instance is None:
                return self
            with vars(instance).setdefault(f"_{self.attrname}_lock", threading.RLock()):
                return super().__get__(instance, owner)
