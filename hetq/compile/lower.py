"""Quantizing, partitioning and compiling one region. This runs in a worker."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from hetq.backends import Backend, DelegateCode, KernelBackend, Log
from hetq.backends.blame import BackendRaised, OwnFault, backends_turn, described, own_turn
from hetq.compile import repeats
from hetq.compile.job import Lower
from hetq.compile.kernels import convert
from hetq.compile.ports import integer_name, output_names, with_handoff
from hetq.compile.prepare import prepare_region
from hetq.compile.rewrites import masks
from hetq.compile.row_scales import as_it_runs
from hetq.compile.verdicts import read_verdicts
from hetq.compile.watching import Decided, lower_watched
from hetq.graph.model import QParams
from hetq.ir import ops
from hetq.ir.capture import Capture
from hetq.ir.float_model import FORWARD, FloatModel
from hetq.ir.materialize import Materializer
from hetq.ir.program import DELEGATE, Compiled, Kernels, Program, Ref, Step, Weight
from hetq.ir.stored import packed
from hetq.ir.tensors import Contents
from hetq.jobs.worker import checkpoint
from hetq.partition.answers import Answer, Cause, Lowered, Rejection, Verdicts
from hetq.upstream.patching import Misfit
from hetq.upstream.runtime import has_kernel
from hetq.upstream.shortcuts import shortcuts


def lower_region(job: Lower) -> Answer:
    try:
        with shortcuts(checkpoint, job.shortcuts, bool(job.region.adapter.kind.runs_on)):
            answer, added = _lower(job)
    except (Exception, OwnFault) as error:
        failure = _failure(error, job.region.adapter.kind.title)
    else:
        return _packed(answer, added)
    # Nobody is blamed for what a shortcut may have broken. A probe blames nobody.
    if job.shortcuts and job.samples:
        return lower_region(replace(job, shortcuts=False))
    return Answer(Verdicts(), failure=failure)


def _failure(error: BaseException, backend: str) -> Rejection:
    """`backend` is the title of the one that was lowering."""
    root = error
    while root.__cause__:
        root = root.__cause__
    first = next((line.strip() for line in str(root).splitlines() if line.strip()), "")
    said = f"{type(root).__name__}: {first[:300]}".rstrip(":. ")
    cause: Cause
    if isinstance(root, Misfit):
        cause = "misfit"
        reason = f"hetq's hook into {backend} does not fit the installed version: {first}"
    elif isinstance(root, (MemoryError, OSError, ImportError)) or "allocate memory" in first:
        # The machine's fault must not pass for the backend's answer.
        cause, reason = "crashed", f"{backend} raised {said}"
    elif isinstance(error, BackendRaised):
        cause, reason = "raised", f"{backend} raised {said}"
    else:
        cause = "internal"
        reason = f"hetq itself raised {said}, which is no fault of {backend} or of the model"
    return Rejection(cause, reason, described(root))


def _packed(answer: Answer, added: Mapping[str, Any]) -> Answer:
    if answer.lowered is None:
        return answer
    return replace(answer, lowered=replace(answer.lowered, contents=packed(added)))


def _lower(job: Lower) -> tuple[Answer, Mapping[str, Any]]:
    """With the new weights and the compiled code."""
    model, contents, region = job.stored.model, job.stored.contents(), job.region
    with backends_turn():
        backend = region.adapter.create()
    backend.method = model.method_of.get(region.units[0], FORWARD)
    source = model.region(region.units)
    quantized, repairs, rewrites, recoveries = prepare_region(job, source, contents, backend)
    quantized = with_handoff(quantized, source.returned, region.handoff)
    shape = repeats.Shape.of(region, quantized, repairs) if job.repeated and job.shortcuts else None
    stamped = shape and repeats.stamped(shape, contents, job.key)
    verdicts, edge = stamped or _compiled(job, quantized, contents, backend, repairs)
    if edge is None:
        return Answer(verdicts), {}
    if shape and not stamped:
        repeats.remember(shape, verdicts, edge, contents, backend)
    kernelless = {step.origin or "": step.op for step in _portable(edge) if not has_kernel(step.op)}
    lowered = Lowered(
        as_it_runs(quantized, backend),
        edge,
        output_names(source.returned, region.handoff),
        _delegates(edge, model, region.units, verdicts),
        *_qparams(quantized, source),
        repairs,
        rewrites,
        recoveries,
        kernelless,
        packed({}),
    )
    return Answer(verdicts, lowered), contents.added


def _compiled(
    job: Lower, quantized: Program, contents: Contents, backend: Backend, repairs: Mapping[str, str]
) -> tuple[Verdicts, Program | None]:
    """There is no program if the verdicts are all that is wanted."""
    model, region, log, verdicts = job.stored.model, job.region, Log(), Verdicts()
    if model.fused.issuperset(region.units):
        return verdicts, quantized  # which becomes kernels only as it is emitted

    @own_turn()
    def watch(graph: fx.Graph, preserved: Callable[[fx.Node], bool]) -> None:
        nonlocal verdicts
        log.rejections += getattr(partitioner, "rejections", ())
        verdicts = read_verdicts(graph, model, region.units, backend, log, preserved, repairs)
        if region.adapter.rewrites:
            verdicts = masks.excused(verdicts, model)
        if job.samples is None or not verdicts.settled(region):
            raise Decided

    materializer = Materializer(quantized, contents)
    exported = materializer.exported()
    kernels: dict[Any, Kernels] = {}
    try:
        with backends_turn(), backend.logging_to(log), materializer.for_every_size():
            partitioner = backend.partitioner()
            if isinstance(backend, KernelBackend):
                converted = convert(exported, backend, log)
                watch(converted.judged, lambda node: False)
                manager = converted.manager
                kernels = {
                    module: Kernels(Capture(contents).exported(made), backend.library)
                    for module, made in converted.kernels.items()
                }
            else:
                manager = lower_watched(exported, backend, partitioner, watch)
            materializer.check_sizes()
    except Decided:
        return verdicts, None
    del exported  # which holds the float weights
    lowered = manager.exported_program(*manager.methods)
    return verdicts, _capture_edge(lowered, quantized, contents, backend, log, kernels, job.key)


def _capture_edge(
    exported: ExportedProgram,
    quantized: Program,
    contents: Contents,
    backend: Backend,
    log: Log,
    kernels: Mapping[Any, Kernels],
    key: str,
) -> Program:
    def compiled(module: Any) -> Compiled:
        code = DelegateCode(
            module.backend_id,
            bytes(module.processed_bytes),
            module.compile_specs,
            module.named_data_store_output,
            module.scratch_specs,
            log.runnable.get(bytes(module.processed_bytes)),
            backend.method,
        )
        body = as_it_runs(Capture(contents).exported(module.original_module), backend)
        contents.added[name := f"{key}/{len(contents.added)}"] = code
        weights = code.named_data.buffers if code.named_data else ()
        size = len(code.processed) + sum(map(len, weights))
        if run := kernels.get(module):
            constants = [weight.spec for step in run.program.steps for weight in step.find(Weight)]
            size = run.program.nbytes(constants)
        rescales = log.rescales.get(code.processed, ())
        return Compiled(name, body, size, rescales, log.estimates.get(code.processed), run)

    edge = Capture(contents, foreign=compiled).exported(exported)
    symbols = {**edge.symbols, **quantized.symbols}
    return replace(edge.with_inputs(list(quantized.inputs)), symbols=symbols)


def _portable(program: Program) -> Iterator[Step]:
    for step in program.steps:
        if step.op != DELEGATE:
            yield step
            for body in step.find(Program):
                yield from _portable(body)


def _delegates(
    edge: Program, model: FloatModel, units: tuple[str, ...], verdicts: Verdicts
) -> dict[str, tuple[str, ...]]:
    """A unit with parts in several delegates counts for the one that does its main work."""
    home: dict[str, str] = {}
    calls = [step for step in edge.steps if step.op == DELEGATE]
    parts = [(call.name, step) for call in calls for step in call.args[0].body.steps]
    for call, step in sorted(parts, key=lambda part: part[1].base not in ops.HEAVY):
        unit = model.owners.get(step.origin or "")
        if unit and step.base not in ops.QDQ and unit not in verdicts.rejected:
            home.setdefault(unit, call)
    # What was folded away goes with the op that it was folded into.
    for unit in units:
        if unit not in verdicts.rejected and (near := [s for s in model.reads[unit] if s in home]):
            home.setdefault(unit, home[near[0]])
    for unit in reversed(units):
        for source in model.reads[unit]:
            if unit in home and source in units and source not in verdicts.rejected:
                home.setdefault(source, home[unit])
    members: dict[str, list[str]] = {call.name: [] for call in calls}
    for unit in units:
        if unit in home:
            members[home[unit]].append(unit)
    return {call: tuple(found) for call, found in members.items()}


def _qparams(
    quantized: Program, source: Program
) -> tuple[dict[str, QParams], Mapping[str, Mapping[str, QParams]]]:
    outputs: dict[str, QParams] = {}
    inputs: dict[str, dict[str, QParams]] = defaultdict(dict)
    for step in quantized.steps:
        if step.qparams is None:
            continue
        held = step.args[0]
        while isinstance(held, Ref) and (up := quantized.by_name.get(held.name)) and up.qparams:
            held = up.args[0]
        maker = quantized.by_name.get(held.name) if isinstance(held, Ref) else None
        if step.base in ops.QUANTIZE and maker and maker.origin:
            outputs[maker.origin] = step.qparams
        elif step.base in ops.DEQUANTIZE and isinstance(held, (Ref, Weight)):
            name = (maker.origin if maker else None) or held.name.removesuffix(integer_name(""))
            for user in quantized.users[step.name]:
                if user.origin and user.origin != name:
                    inputs[user.origin][name] = step.qparams
    for step in source.steps:  # the user's own, whatever kernel has taken its place
        if step.base in ops.DEQUANTIZE and step.qparams and isinstance(step.args[0], Weight):
            for user in source.users[step.name]:
                inputs[user.origin or ""][step.args[0].name] = step.qparams
    # A folded batch norm has no step left; its value is that of the op before it.
    present = {step.origin for step in quantized.steps}
    for step in source.steps:
        maker = source.by_name.get(step.reads[0]) if step.reads else None
        if step.origin and step.origin not in present and maker and maker.origin in outputs:
            outputs[step.origin] = outputs[maker.origin or ""]
    return outputs, dict(inputs)
