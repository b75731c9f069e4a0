"""Checks of what a plan hands to Vela, which would otherwise fail once for every region."""

import configparser
from collections.abc import Sequence
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

from hetq.errors import nearest

OWN_CONFIG = "Arm/vela.ini"

_FLAGS = (
    "--optimise",
    "--arena-cache-size",
    "--tensor-allocator",
    "--max-block-dependency",
    "--cpu-tensor-alignment",
    "--hillclimb-max-iterations",
    "--recursion-limit",
    "--force-symmetric-int-weights",
    *(f"--disable-{what}" for what in ("chaining", "fwd", "cascading", "buffering", "ifm-reuse")),
)
"""Those that shape the compiled stream. Others write files, and a plan may come from anyone."""

_OPTIONS = {
    "--accelerator-config": "target",
    "--config": "config_ini",
    "--system-config": "system_config",
    "--memory-mode": "memory_mode",
    "--cop-format": "direct_drive",
    "--separate-io-regions": "direct_drive",
}


def checked_flags(flags: str | Sequence[str]) -> tuple[str, ...]:
    words = tuple((flags if isinstance(flags, str) else " ".join(flags)).split())
    for before, word in zip(("", *words), words, strict=False):
        flag = word.partition("=")[0]
        if flag in _OPTIONS:
            raise ValueError(f"Use the option {_OPTIONS[flag]} in place of {flag}")
        if flag not in _FLAGS and not (before in _FLAGS and word.isalnum()):
            raise ValueError(f"hetq does not pass {flag} to Vela. {nearest(flag, _FLAGS)}")
    return words


def checked_file(path: str) -> str:
    """Absolute, as Vela looks for a path of two parts among its own files."""
    file = Path(path).absolute()
    if file.suffix != ".ini" or not file.is_file():
        raise ValueError(f"There is no .ini file {file}")
    if len(str(file).split()) > 1:
        raise ValueError("ExecuTorch cannot hand Vela a path with a space in it")
    return str(file)


def check_section(kind: str, name: str | None, config: str | None) -> None:
    """`kind` is `System_Config` or `Memory_Mode`."""
    if name is None or (file := Path(config) if config else _own_config()) is None:
        return
    try:
        sections = _sections(file.read_bytes())
    except (OSError, UnicodeError, configparser.Error) as error:
        raise ValueError(f"Cannot read {file}: {str(error).splitlines()[0]}") from None
    names = [each.partition(".")[2] for each in sections if each.startswith(f"{kind}.")]
    if name not in names:
        raise ValueError(f"{config or OWN_CONFIG} has no such {kind}. {nearest(name, names)}")


@lru_cache(maxsize=8)
def _sections(content: bytes) -> list[str]:
    parser = configparser.ConfigParser(strict=False)
    parser.read_string(content.decode())
    return parser.sections()


def _own_config() -> Path | None:
    """None where Vela is not installed."""
    package = find_spec("ethosu")
    folders = package.submodule_search_locations or () if package else ()
    files = (Path(folder, "config_files", OWN_CONFIG) for folder in folders)
    return next(filter(Path.is_file, files), None)
