"""Running VGF on the CPU: ExecuTorch's runtime, over Arm's emulation layer, over lavapipe."""

import ctypes
import os
import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_LAYERS = ("Graph", "Tensor")
"""From the application down: the first is built on the extension that the second emulates."""


@cache
def missing() -> str | None:
    """What this machine lacks, and how to get it."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "Linux on x86-64"
    needed = []
    if not all(map(_layer_files, _LAYERS)):
        needed.append("Arm's emulation layer (pip install 'hetq[vgf]')")
    if not (_lavapipe() and _has_loader()):
        needed.append("lavapipe and the Vulkan loader (apt install mesa-vulkan-drivers libvulkan1)")
    return " and ".join(needed) or None


def load(pte: bytes) -> Callable[[Sequence[Any]], Sequence[Any]]:
    from executorch.runtime import Runtime

    layers = [files for name in _LAYERS if (files := _layer_files(name))]
    # A manifest names its library without a path, and the search path is fixed when a process
    # starts. A library that is loaded already is found by its name.
    for _, library in layers:
        ctypes.CDLL(str(library))
    settings = {
        # Files and not their folder: some loaders stack layers in the order that they find them.
        "VK_LAYER_PATH": os.pathsep.join(str(manifest) for manifest, _ in layers),
        "VK_INSTANCE_LAYERS": os.pathsep.join(f"VK_LAYER_ML_{name}_Emulation" for name in _LAYERS),
        # No GPU, so that every machine gives one answer. Older loaders know only the second name.
        "VK_DRIVER_FILES": str(_lavapipe()),
        "VK_ICD_FILENAMES": str(_lavapipe()),
        "MESA_SHADER_CACHE_DISABLE": "true",
    }
    with _environment(settings):
        program = Runtime.get().load_program(pte)
        method = program.load_method("forward")
    # The program owns the bytes that the method reads.
    return lambda inputs, owner=program: method.execute(inputs)  # type: ignore[misc]


def _layer_files(name: str) -> tuple[Path, Path] | None:
    """A layer's manifest and its library."""
    if not ((spec := find_spec("emulation_layer")) and spec.origin):
        return None
    folder = Path(spec.origin).with_name("deploy")
    manifest = folder / "share/vulkan/explicit_layer.d" / f"VkLayer_{name}.json"
    library = next(folder.glob(f"lib*/libVkLayer_{name}.so"), None)
    return (manifest, library) if library and manifest.is_file() else None


def _lavapipe() -> Path | None:
    """Its manifest, from the system's data folders, where the Vulkan loader also looks."""
    folders = (os.environ.get("XDG_DATA_DIRS") or "/usr/local/share:/usr/share").split(os.pathsep)
    names = "lvp_icd.x86_64.json", "lvp_icd.json"
    files = (Path(folder, "vulkan/icd.d", name) for folder in folders for name in names)
    return next(filter(os.path.isfile, files), None)


def _has_loader() -> bool:
    try:
        ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return False
    return True


@contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)
