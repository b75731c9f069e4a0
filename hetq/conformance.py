"""The conformance check: what an adapter gets wrong, found by using it as a plan would."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Literal

from hetq.backends import Backend, BackendOptions, KernelBackend, registry
from hetq.backends.registry import Adapter
from hetq.errors import InputError
from hetq.plan import PORTABLE, Plan, Target
from hetq.results.accuracy import decibels

if TYPE_CHECKING:
    from hetq.results.result import Result

_LEAST_DB = 15.0
"""4-bit weights give about 20 dB on the trial model."""
_TARGET = "tried"
_IMPORTS_TORCH = """
import sys
from hetq.backends.registry import Adapter
Adapter(sys.argv[1], "", "", "").kind.missing()
sys.exit(3 * ("torch" in sys.modules))
"""


@dataclass(frozen=True)
class Check:
    step: Literal["declare", "import", "create", "compile", "quantize", "run"]
    outcome: Literal["passed", "failed", "skipped"]
    message: str
    scheme: str | None = None


def check_backend(name: str, schemes: Iterable[str] | None = None) -> list[Check]:
    """Checks each of a backend's schemes, or these, as far as this machine allows."""
    registry.source_of(name)
    try:
        adapter = registry.adapter(Target(backend=name))
    except (InputError, AttributeError) as error:
        hint = "A plan must be able to name it with no options."
        return [Check("declare", "failed", f"{error} {hint}")]
    faults = [Check("declare", "failed", fault) for fault in _misdeclared(name, adapter.kind)]
    checks = [*(faults or [Check("declare", "passed", "")]), _import(adapter)]
    if missing := adapter.kind.missing():
        return [*checks, Check("create", "skipped", f"Needs {missing}")]
    for scheme in () if faults else schemes or adapter.kind.schemes:
        checks += _try(Target(backend=name, quantization=scheme))
    return checks


def _misdeclared(name: str, kind: type[Backend]) -> Iterator[str]:
    from hetq.run.runners import RUNNERS

    if kind.name != name:
        yield f"Its entry point is named {name!r}, but its name is {kind.name!r}."
    if unknown := sorted(set(kind.activations) - set(kind.schemes)):
        yield f"activations names {', '.join(unknown)}, which is not among its schemes."
    if isinstance(kind.packages, str):
        yield "packages must be a list of names, and not one string."
    if not issubclass(kind.Options, BackendOptions):
        yield "Options must be a subclass of BackendOptions, or misspelt options are ignored."
    if kind.runs_on not in RUNNERS:
        yield f"runs_on is {kind.runs_on!r}. It must be one of {', '.join(map(repr, RUNNERS))}."
    if issubclass(kind, KernelBackend):
        if steps := sorted(kind.own_steps()):
            yield f"A KernelBackend has passes(), and its {steps[0]}() would never be called."
        if not getattr(kind, "library", None):
            yield "library must name the module that registers its kernels' operators."
    elif (kind.runs_on == "reference") != (kind.run is not Backend.run):
        yield "It must define run() if runs_on is 'reference', and only then."


def _import(adapter: Adapter) -> Check:
    command = [sys.executable, "-c", _IMPORTS_TORCH, adapter.source]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode == 3:
        fault = "Importing it imports torch, which slows every command. Import inside the methods."
        return Check("import", "failed", fault)
    if done.returncode:
        return Check("import", "failed", f"A worker cannot import it: {done.stderr[-300:]}")
    return Check("import", "passed", "")


@dataclass(frozen=True)
class _Create:
    """A job. It says what is wrong with the objects that the adapter makes, if anything."""

    adapter: Adapter
    timeout: float = 300

    def __call__(self) -> str | None:
        from executorch.exir.backend.partitioner import Partitioner
        from torchao.quantization.pt2e.quantizer import Quantizer

        for method, base in (("quantizer", Quantizer), ("partitioner", Partitioner)):
            try:
                one, other = (getattr(self.adapter.create(), method)() for _ in range(2))
            except Exception as error:
                return f"{method}() raises {type(error).__name__}: {error}"
            if one is not None and not isinstance(one, base):
                wanted = f"{base.__module__}.{base.__name__}"
                return f"{method}() returns a {type(one).__name__}, which is not a {wanted}."
            if one is not None and one is other:
                return f"{method}() returns one object twice. Each region needs a new one."
        if isinstance(backend := self.adapter.create(), KernelBackend):
            try:
                import_module(backend.library)
                backend.passes()
            except Exception as error:
                return f"Its library or passes() raises {type(error).__name__}: {error}"
        return None


def _try(target: Target) -> Iterator[Check]:
    from hetq.jobs.job import WorkerLost
    from hetq.jobs.pool import shared_workers

    adapter = registry.adapter(target)
    try:
        fault = shared_workers().submit(_Create(adapter)).result()
    except WorkerLost as lost:
        fault = f"The process {lost.how}. {lost.output}"
    yield Check("create", "failed" if fault else "passed", fault or "", adapter.scheme)
    if fault:
        return
    result = _trial(target)
    for step in (_compiled, _quantized, _ran):
        yield (check := step(adapter, result))
        if check.outcome == "failed":
            return


def _trial(target: Target) -> Result:
    import torch
    from torch import nn

    from hetq.project import open

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(32, 8)
        samples = [(torch.randn(1, 3, 6, 6),) for _ in range(8)]
    program = torch.export.export(nn.Sequential(*layers).eval(), samples[0])
    plan = Plan(targets={_TARGET: target}, default=_TARGET)
    with open(program, samples, plan) as project:
        return project.verify()


def _compiled(adapter: Adapter, result: Result) -> Check:
    kind, scheme = adapter.kind, adapter.scheme
    # A failure that hetq worked around, by moving the op, is still the adapter's.
    for finding in result.findings:
        ran = finding.kind in ("miscompile", "will-not-run")
        if (finding.reproducible and not ran) or finding.kind == "hetq-fault":
            return Check("compile", "failed", f"{finding.message} {finding.detail or ''}", scheme)
    taken = sum(node.actual == _TARGET for node in result.nodes.values())
    if kind.name != PORTABLE and not (taken and result.delegates):
        said = next((node.reason for node in result.nodes.values() if node.reason), "")
        fault = f"It makes no delegate of convolutions, a ReLU or a linear layer. {said}"
        return Check("compile", "failed", fault, scheme)
    said = f"It takes {taken} of {len(result.nodes)} ops."
    if not kind.deployable:
        return Check("compile", "skipped", f"{said} It has no compiler.", scheme)
    return Check("compile", "passed", said, scheme)


def _quantized(adapter: Adapter, result: Result) -> Check:
    nodes, scheme = result.nodes.values(), adapter.scheme
    grids = [
        grid for node in nodes for grid in (node.qparams, *node.input_qparams.values()) if grid
    ]
    static = {node.qparams.dtype for node in nodes if node.qparams and not node.qparams.dynamic}
    declared = adapter.numerics.static_type
    if static != ({declared} if declared else set()):
        found = " and ".join(sorted(static)) or "not statically quantized"
        fault = f"Activations are {found}, but the scheme {scheme!r} declares {declared!r}."
        return Check("quantize", "failed", fault, scheme)
    if not grids:
        return Check("quantize", "skipped", "It makes no integers.", scheme)
    return Check("quantize", "passed", ", ".join(sorted({grid.dtype for grid in grids})), scheme)


def _ran(adapter: Adapter, result: Result) -> Check:
    scheme, accuracy = adapter.scheme, result.accuracy
    errors = [f for f in result.findings if f.severity == "error" or f.kind == "imprecise"]
    if errors or accuracy is None:
        said = " ".join(f"{finding.message} {finding.detail or ''}" for finding in errors)
        return Check("run", "failed", said, scheme)
    said = f"{decibels(accuracy.closeness_db)} ({accuracy.measured_on})"
    if accuracy.closeness_db < _LEAST_DB:
        return Check("run", "failed", f"{said} is under {_LEAST_DB:g} dB.", scheme)
    if adapter.kind.runs_on in ("emulator", "reference"):
        said = f"{said}. {adapter.kind.note_here()}".strip()
    return Check("run", "passed" if adapter.kind.runs_on else "skipped", said, scheme)
