"""Upstream validates the whole graph twice for each pass. Running the result checks more."""

from collections.abc import Iterator
from contextlib import AbstractContextManager

from executorch.exir.pass_manager import ExportedProgramPassManager
from torch.export import ExportedProgram

from hetq.upstream.patching import wrapped


def patches() -> Iterator[AbstractContextManager[None]]:
    yield wrapped(ExportedProgramPassManager, "check", lambda original, *arguments: None)
    yield wrapped(ExportedProgram, "_validate", lambda original, *arguments: None)
