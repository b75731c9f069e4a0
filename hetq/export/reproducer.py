"""The few ops of a finding as a zip file for a bug report. It needs no hetq."""

import io
import zipfile
from dataclasses import dataclass
from importlib.metadata import version
from itertools import islice

import torch

from hetq.analysis.situation import Situation
from hetq.backends import registry
from hetq.backends.registry import Adapter
from hetq.errors import InputError
from hetq.export.standalone import adapter_source
from hetq.export.text import templates
from hetq.ir.materialize import Materializer
from hetq.lowering.engine import Engine
from hetq.lowering.scheduler import Work, intact
from hetq.lowering.snapshot import Snapshot, Stash, float_values
from hetq.result import Finding

_SAMPLES = 4


@dataclass(frozen=True)
class _Save:
    """A job: the units as a `.pt2`, and some of their float inputs."""

    snapshot: Snapshot
    samples: Stash
    units: tuple[str, ...]

    def __call__(self) -> dict[str, bytes]:
        model, contents = self.snapshot.model, self.snapshot.contents()
        region = model.region(self.units)
        calls = (self.samples[position] for position in range(self.samples.count))
        inputs = islice(float_values(model, contents, list(region.inputs), calls), _SAMPLES)
        samples = [
            tuple(v.clone() if torch.is_tensor(v) else v for v in values) for values in inputs
        ]
        files = {"model.pt2": io.BytesIO(), "samples.pt": io.BytesIO()}
        torch.export.save(Materializer(region, contents).exported(), files["model.pt2"])
        torch.save(samples, files["samples.pt"])
        return {name: file.getvalue() for name, file in files.items()}


def reproducer(engine: Engine, now: Situation, finding: Finding, work: Work) -> bytes:
    if not finding.reproducible:
        raise InputError("This finding is not a backend's failure, so it has no reproducer.")
    units, adapter = _failure(now, finding)
    job = _Save(engine.prepared.snapshot, engine.samples, units)
    [files] = intact(
        engine.scheduler.run({engine.key("save", units): job}, work, "narrowing"), "saving"
    )
    backend = adapter.create()
    runs_on = backend.runs_on if backend.runs_its_own_bytes else None
    methods = ["folds_weights", "quantizer", "partitioner"]
    methods += ["run"] if runs_on == "reference" else []
    files["reproduce.py"] = templates.get_template("reproduce.py.jinja").render(
        title=backend.name,
        adapter=adapter_source(adapter, "Target", methods),
        runs_on=runs_on,
        quantized=now.model.quantized,
    )
    versions = ", ".join(f"{name} {version(name)}" for name in ("executorch", "torch", "torchao"))
    files["README.txt"] = "\n\n".join(
        [
            finding.message,
            *filter(None, [finding.detail]),
            f"Seen with {versions}. Run: python reproduce.py",
            "model.pt2 holds these ops' weights, and samples.pt a few of their inputs.\n",
        ]
    )
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as out:
        for name, content in files.items():
            out.writestr(name, content)
    return archive.getvalue()


def _failure(now: Situation, finding: Finding) -> tuple[tuple[str, ...], Adapter]:
    first = finding.nodes[0]
    for move in now.journey(first):
        if move.rejection.culprits and move.rejection.reason in finding.message:
            target = now.plan.targets.get(move.target) or registry.PORTABLE_TARGET
            return move.rejection.culprits, registry.adapter(target)
    return finding.nodes, now.part_of[first].region.adapter
