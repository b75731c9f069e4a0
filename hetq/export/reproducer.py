"""The few ops of a finding as a zip file for a bug report. It needs no hetq."""

import io
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import version
from itertools import islice

import torch

from hetq.analysis.situation import Situation
from hetq.backends import KernelBackend, registry
from hetq.backends.registry import Adapter
from hetq.errors import InputError
from hetq.export.standalone import adapter_source, definitions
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
    files["reproduce.py"] = stock_flow(adapter, now.model.quantized)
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


def stock_flow(adapter: Adapter, quantized: bool) -> str:
    """A script that lowers the `model.pt2` beside it for this target, and runs it if it can."""
    kind = adapter.kind
    runs_on = kind.runs_on if kind.runs_its_own_bytes else None
    has_passes = issubclass(kind, KernelBackend)
    methods = ["folds_weights", "quantizer", "adjust"]
    methods += ["preserved_ops", "passes"] if has_passes else ["partitioner"]
    methods += ["run"] if runs_on == "reference" and not has_passes else []
    statements = [
        *definitions("hetq.lowering.quantize", {"respecify"}),
        *adapter_source(adapter, "Target", methods),
    ]
    return templates.get_template("reproduce.py.jinja").render(
        title=kind.name,
        adapter=_joined(statements),
        runs_on=runs_on,
        has_passes=has_passes,
        quantized=quantized,
    )


def _joined(statements: Iterable[str]) -> str:
    """Each once, with the imports first."""
    distinct = dict.fromkeys(statements)
    imports = [text for text in distinct if text.startswith(("import ", "from "))]
    return "\n\n\n".join(["\n".join(imports), *(text for text in distinct if text not in imports)])


def _failure(now: Situation, finding: Finding) -> tuple[tuple[str, ...], Adapter]:
    first = finding.nodes[0]
    for move in now.journey(first):
        if move.rejection.culprits and move.rejection.reason in finding.message:
            target = now.plan.targets.get(move.target) or registry.PORTABLE_TARGET
            return move.rejection.culprits, registry.adapter(target)
    return finding.nodes, now.part_of[first].region.adapter
