"""How a script that has no hetq gets at a target: by its recipe, or by a copy of its adapter."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hetq.backends import Backend, KernelBackend, registry
from hetq.backends.registry import Adapter
from hetq.export.text import templates
from hetq.jobs.modules import imports

_ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Spelling:
    """A target as Python source."""

    adapter: str
    """An expression for the adapter itself, which needs `copies`."""
    lowering: str
    """The arguments of `function`, after the program."""
    imports: tuple[str, ...]
    environment: dict[str, str]
    needs_adapter: bool
    own_flow: bool
    """Whether the adapter has steps of its own around the partitioner."""

    @property
    def function(self) -> str:
        """The script's function that takes `lowering`."""
        return "lower_by_flow" if self.own_flow else "lower"


def spelling(adapter: Adapter) -> Spelling:
    """This imports the backend's SDK, so it is for a worker."""
    backend = adapter.create()
    kind = f"{_module_name(adapter)}:{adapter.kind.__name__}"
    made = f"adapter({kind!r}, {adapter.scheme!r}, {json.loads(adapter.options)!r})"
    method = "passes" if isinstance(backend, KernelBackend) else "partitioner"
    recipe = backend.recipe() if _follows_recipe(adapter.kind, method) else None
    lowering = f"{method}={recipe!r}" if recipe else f"{method}={made}.{method}()"
    # A reproducer needs the adapter to load an emulator too.
    needed = bool(backend.own_steps()) or backend.runs_on == "emulator"
    if own_flow := needed and method == "partitioner":
        recipe, lowering = None, f"backend={made}"
    if isinstance(backend, KernelBackend):
        lowering += f", preserve={' '.join(map(str, backend.preserved_ops()))!r}"
    if portable := adapter == registry.adapter(registry.PORTABLE_TARGET):
        lowering = "partitioner=None"
    imports = tuple(recipe.imports()) if recipe else ()
    environment, copied = dict(backend.environment), not (recipe or portable)
    return Spelling(made, lowering, imports, environment, copied, own_flow)


def _follows_recipe(kind: type[Backend], method: str) -> bool:
    """Not if a subclass has overridden the method and left the recipe behind."""
    owner = next(base for base in kind.__mro__ if {"recipe", method} & vars(base).keys())
    return "recipe" in vars(owner)


def _module_name(adapter: Adapter) -> str:
    """A file's own name may be no identifier, or be that of a library."""
    return adapter.kind.__module__.replace("hetq_backend_", "backend_")


def copies(adapters: Sequence[Adapter]) -> dict[str, bytes]:
    """The folder `adapters`: backend files, and the files of hetq that adapters build on."""
    # `ir.ops` imports this one only when it is called.
    found, wanted = dict[str, Path](), ["hetq.upstream.torch_names"]
    for adapter in adapters:
        own = registry.files_of(adapter.source)
        if adapter.source.rpartition(":")[0].endswith(".py"):
            found[f"{_module_name(adapter)}.py"] = own[0]
            found |= {file.relative_to(own[0].parent).as_posix(): file for file in own[1:]}
        if not own[0].is_relative_to(_ROOT / "hetq"):
            wanted += (module for file in own for module in imports(file))
        wanted.append(getattr(adapter.kind, "library", ""))
    # An adapter may reach any backend, through a base class or an import inside a method.
    backends = set(_ROOT.glob("hetq/backends/**/*.py")) - {Path(registry.__file__)}
    for file in _with_imports([*backends, *_own_files(wanted)]):
        found[file.relative_to(_ROOT).as_posix()] = file
    loader = templates.get_template("adapters.py.jinja").render().encode()
    return {"adapters/__init__.py": loader} | {
        f"adapters/{name}": file.read_bytes() for name, file in sorted(found.items())
    }


def _with_imports(pending: list[Path]) -> set[Path]:
    found = set[Path]()
    while pending:
        if (file := pending.pop()) not in found:
            found.add(file)
            pending += _own_files(imports(file, lazy=False))
    return found


def _own_files(modules: Iterable[str]) -> Iterator[Path]:
    """The files that importing these runs, for those that are hetq's."""
    for parts in (module.split(".") for module in modules if module.startswith("hetq.")):
        for place in (_ROOT.joinpath(*parts[:depth]) for depth in range(2, len(parts) + 1)):
            # By the listing, since a file system may take the class `Plan` for `plan.py`.
            yield from (f for f in place.parent.glob("*.py") if f.stem == place.name)
            yield from place.glob("__init__.py")
