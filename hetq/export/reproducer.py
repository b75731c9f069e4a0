"""The few ops of a finding as a zip file for a bug report. It needs no hetq."""

import io
import os
import re
import subprocess
import sys
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from tempfile import TemporaryDirectory
from typing import Any

import torch

from hetq.analysis.placed import PlacedModel
from hetq.backends import KernelBackend, registry
from hetq.backends.registry import Adapter
from hetq.calibrate.samples import Samples
from hetq.compile.engine import Engine
from hetq.compile.job import Lower
from hetq.errors import InputError
from hetq.export import regions
from hetq.export.adapters import copies, spelling
from hetq.export.text import templates, versions, zipped
from hetq.ir import ops
from hetq.ir.program import Program
from hetq.ir.stored import float_values
from hetq.jobs.job import Job, Work, WorkerLost
from hetq.jobs.operators import Library
from hetq.partition.answers import Region
from hetq.results.result import Finding

_SAMPLES = 4
_WRONG = 4
"""The script's exit code for wrong values. Python gives 1 for an exception."""
_FOUND_BY_RUNNING = ("miscompile", "will-not-run")
"""The kinds of finding whose ops are still on the target that has the fault."""
_MAY_DIE = ("backend-crashed", "delegate-failed", "will-not-run")
_STARTING_SECONDS = 45
_EXCEPTION = re.compile(r"^(?:\w+\.)*(\w*(?:Error|Exception)\w*(?:: .+)?)$", re.MULTILINE)


@dataclass(frozen=True)
class _Save(Job):
    """Without `quantize` the ops stay in float, and the script quantizes them."""

    lower: Lower
    samples: Samples
    quantize: bool

    @property
    def timeout(self) -> float:
        return self.lower.timeout

    def if_lost(self, lost: WorkerLost, stage: str) -> Any:
        return None if self.quantize else super().if_lost(lost, stage)

    def __call__(self) -> dict[str, bytes] | None:
        """None if quantizing raises, which is then the fault to show."""
        stored, region = self.lower.stored, self.lower.region
        model, contents = stored.model, stored.contents()
        program = source = model.region(region.units)
        if self.quantize:
            try:
                program = regions.quantized(self.lower, contents)
            except (Exception, SystemExit):
                return None
        program = regions.with_sizes(program)
        sizes = [program.size(v) for name, v in program.inputs.items() if name not in source.inputs]
        samples = [(*inputs, *sizes) for inputs in self._inputs(source)]
        torch.save(samples, saved := io.BytesIO())
        files = {"model.pt2": regions.pt2(program, contents), "samples.pt": saved.getvalue()}
        calls_them = model.custom.intersection(map(ops.namespace, program.operators()))
        libraries = stored.libraries if calls_them else ()
        return files | _script(region.adapter, program, not self.quantize, libraries)

    def _inputs(self, region: Program) -> Iterator[list[Any]]:
        """Those of the first call of each extreme, where a fault may hide, and of the first few."""
        stored, samples = self.lower.stored, self.samples
        chosen = [0, *samples.one_of_each, *range(1, _SAMPLES)][:_SAMPLES]
        calls = (samples[position] for position in samples.order[: max(chosen) + 1])
        values = float_values(stored.model, stored.contents(), list(region.inputs), calls)
        for call, inputs in enumerate(values):
            if call in chosen:
                yield [value.clone() if torch.is_tensor(value) else value for value in inputs]


def reproducer(engine: Engine, now: PlacedModel, finding: Finding, work: Work) -> bytes:
    if not finding.reproducible:
        raise InputError("This finding is not a backend's failure, so it has no reproducer.")
    job = engine.job(_failure(engine, now, finding))
    files = _files(engine, job, work)
    outcome, output = _try(files, finding, job.timeout + _STARTING_SECONDS)
    paragraphs = (
        finding.message,
        finding.detail,
        f"Seen with {versions()}. Run: python reproduce.py",
        f"hetq ran this script before it saved it. {outcome}",
        output and f"The end of what it printed:\n{output}",
        "adapters/ holds the source of the backend's adapter." * ("adapters/__init__.py" in files),
        "model.pt2 holds these ops' weights, and samples.pt a few of their inputs.\n",
    )
    readme = "\n\n".join(text for text in paragraphs if text)
    return zipped(files | {"README.txt": readme.encode()})


def _files(engine: Engine, job: Lower, work: Work) -> dict[str, bytes]:
    """The job's region, quantized if its quantizer gets that far, with the script."""

    def save(quantize: bool) -> Any:
        return engine.jobs.run([_Save(job, engine.samples, quantize)], work, "narrowing")[0]

    return save(True) or save(False)


def _script(
    adapter: Adapter, program: Program, quantizes: bool, libraries: Sequence[Library]
) -> dict[str, bytes]:
    kind, target = adapter.kind, spelling(adapter)
    runs: str | None = kind.runs_on if kind.runs_its_own_bytes else None
    if runs == "reference" and issubclass(kind, KernelBackend):
        runs = "kernels"
    copied = target.needs_adapter or quantizes or runs in ("reference", "kernels")
    rounds = quantizes or any(step.base in ops.QDQ for step in program.steps)
    text = templates.get_template("reproduce.py.jinja").render(
        target=target,
        copied=copied,
        libraries=libraries,
        quantizes=quantizes,
        runs=runs,
        wrong=_WRONG,
        least_db=25 if rounds else 50,
    )
    return {"reproduce.py": text.encode()} | (copies([adapter]) if copied else {})


def _try(files: Mapping[str, bytes], finding: Finding, timeout: float) -> tuple[str, str]:
    """Whether the script shows the finding's fault, in words, and the end of its output."""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    with TemporaryDirectory() as folder:
        zipfile.ZipFile(io.BytesIO(zipped(files))).extractall(folder)
        command = [sys.executable, "-W", "ignore", "reproduce.py"]
        try:
            done = subprocess.run(
                command, cwd=folder, env=env, capture_output=True, timeout=timeout
            )
        except subprocess.TimeoutExpired:
            what, output = f"did not end in {timeout:.0f} seconds", ""
            same = finding.kind == "backend-hung"
        else:
            output = (done.stderr + done.stdout).decode(errors="replace").replace(folder, ".")
            what, same = _judged(done.returncode, output, finding)
    verdict = "It reproduces the fault" if same else "It does NOT reproduce the fault"
    return f"{verdict}: it {what}.", "\n".join(output.splitlines()[-12:])


def _judged(code: int, output: str, finding: Finding) -> tuple[str, bool]:
    if code == 0:
        return "ends without an error", False
    if code == _WRONG:
        return "computes wrong values", finding.kind == "miscompile"
    if code != 1:
        return f"dies with status {code}", finding.kind in _MAY_DIE
    raised = (line.strip()[:200] for line in _EXCEPTION.findall(output))
    same = any(line in (finding.detail or "") for line in raised)
    return "raises the same exception" if same else "raises another exception", same


def _failure(engine: Engine, now: PlacedModel, finding: Finding) -> Region:
    """The fewest units that showed the fault, on the target that had it."""
    first = finding.nodes[0]
    for move in now.journey(first):
        why = move.rejection
        if why.culprits and finding.kind not in _FOUND_BY_RUNNING and finding.detail == why.detail:
            target = registry.fitted(now.plan).targets.get(move.target) or registry.PORTABLE_TARGET
            adapter = registry.adapter(target, now.plan.rewrites)
            return replace(Region.guarded(adapter, why.culprits, engine.guards), keeps_rejects=True)
    return now.part_of[first].region.cut_to(finding.nodes)
