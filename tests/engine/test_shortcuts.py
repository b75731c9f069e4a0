"""Each shortcut gives what the plain path gives. These fail when upstream changes under a patch."""

from dataclasses import replace
from importlib import import_module
from inspect import signature

import numpy as np
import pytest
import torch
from support import Net, cnn, plan, samples, transformer
from torch import nn
from torchao.quantization.pt2e import HistogramObserver

import hetq
from hetq.calibrate.replay import replayed
from hetq.calibrate.statistics import Stats
from hetq.compile.job import Lower
from hetq.jobs.job import ALWAYS
from hetq.jobs.pool import shared_workers
from hetq.upstream.shortcuts import fitting, shortcuts


def assorted():
    def forward(m, x):
        y = nn.functional.interpolate(m.up(x), scale_factor=2, mode="bilinear")
        left, right = nn.functional.hardswish(m.norm(y)).chunk(2, 1)
        y = nn.functional.max_pool2d(left * right.sigmoid() / 2, 2).detach().permute(0, 2, 3, 1)
        return m.head(y.contiguous().float()).log_softmax(-1)

    parts = {"up": nn.ConvTranspose2d(3, 4, 2), "norm": nn.GroupNorm(2, 4), "head": nn.Linear(2, 5)}
    return Net(forward, **parts), (torch.randn(1, 3, 5, 5),)


class Plain:
    """The real workers, told to take no shortcut."""

    def submit(self, job):
        return shared_workers().submit(
            replace(job, shortcuts=False) if isinstance(job, Lower) else job
        )


@pytest.mark.parametrize(
    ("make", "target"),
    [(cnn, "cpu"), (cnn, "u85"), (transformer, "dynamic"), (assorted, "cpu"), (assorted, "tosa")],
)
def test_the_pte_is_the_same_byte_for_byte(make, target, cold_cache):
    model, results = make(), []
    for executor in (None, Plain()):
        cold_cache()
        with hetq.open(model, "example", plan=plan(target), executor=executor) as project:
            results.append(project.verify())
    assert results[0].nodes == results[1].nodes
    assert results[0].delegates == results[1].delegates
    assert results[0].accuracy == results[1].accuracy is not None
    first, second = (tosa_in(each.pte) if target == "tosa" else each.pte for each in results)
    assert first
    assert first == second


def tosa_in(pte):
    """Each TOSA operator with its attributes and tensors. Tracing changes only their names."""
    from executorch.exir._serialize._program import deserialize_pte_binary
    from tosa.TosaGraph import TosaGraph

    found = []
    for delegate in deserialize_pte_binary(pte).program.backend_delegate_data:
        block = TosaGraph.GetRootAs(delegate.data).Regions(0).Blocks(0)
        tensors = {t.Name(): t for t in map(block.Tensors, range(block.TensorsLength()))}
        shapes = {s.Name(): s for s in map(block.Shapes, range(block.ShapesLength()))}
        numbers = {}

        def described(name, tensors=tensors, shapes=shapes, numbers=numbers):
            held, number = tensors.get(name) or shapes[name], numbers.setdefault(name, len(numbers))
            kind = (held.Type(), np.ravel(held.ShapeAsNumpy()).tolist()) if name in tensors else ()
            return number, kind, np.ravel(held.DataAsNumpy()).tobytes()

        for op in map(block.Operators, range(block.OperatorsLength())):
            names = (*map(op.Inputs, range(op.InputsLength())), op.Outputs(0))
            found.append((op.Op(), attributes_of(op), *map(described, names)))
    return found


def attributes_of(op):
    from tosa.Attribute import Attribute

    name = next(name for name, number in vars(Attribute).items() if number == op.AttributeType())
    if name == "NONE":
        return None
    table = getattr(import_module(f"tosa.{name}"), name)()
    table.Init(op.Attribute().Bytes, op.Attribute().Pos)
    readers = (getattr(table, field) for field in dir(table) if field[0].isupper())
    return [np.ravel(read()).tolist() for read in readers if not signature(read).parameters]


def test_a_result_that_is_never_run_keeps_upstreams_validation():
    program = torch.export.export(nn.ReLU(), (torch.ones(2),))
    del program.graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default)[0].meta[
        "val"
    ]
    with shortcuts(lambda: None, will_run=True):
        program.validate()
    with shortcuts(lambda: None), pytest.raises(Exception, match="val"):
        program.validate()


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16])
@pytest.mark.parametrize(("count", "power"), [(200_000, 1), (200_000, 5), (300, 3)])
def test_the_clip_range_is_upstreams(dtype, count, power):
    observer = HistogramObserver(dtype=dtype)
    observer(torch.randn(count) ** power + 0.3)
    plain = observer.calculate_qparams()
    with shortcuts(lambda: None):
        assert observer.calculate_qparams() == plain


def test_stored_statistics_give_the_qparams_of_observing_every_sample(cold_cache):
    module, example = cnn()
    data = samples(example, 20)
    observer, stats = HistogramObserver(dtype=torch.int8, eps=2**-12), None
    for (sample,) in data:
        stats = Stats.of(observer(module.stem(sample)), stats)
    with hetq.open((module, example), data, plan()) as project:
        found = project.lower().nodes["conv2d"].qparams
    scale, zero_point = observer.calculate_qparams()
    assert stats.counts.sum() == pytest.approx(20 * 8 * 64)
    assert found.scales[0] == pytest.approx(scale.item(), rel=0.02)
    assert abs(found.zero_points[0] - zero_point.item()) <= 2


def test_a_thinned_tensor_gives_the_qparams_of_the_whole():
    from hetq.calibrate.observers import _thinned

    scores = (3 * torch.randn(6, 1024, 1024)).softmax(-1).log()
    whole, thinned = HistogramObserver(dtype=torch.int8), HistogramObserver(dtype=torch.int8)
    whole(scores)
    thinned(sample := _thinned(scores))
    assert sample.numel() < scores.numel() / 4
    assert (thinned.min_val, thinned.max_val) == (whole.min_val, whole.max_val)
    assert thinned.calculate_qparams()[0] == pytest.approx(whole.calculate_qparams()[0], rel=0.03)


def test_every_shortcut_fits_and_one_that_does_not_turns_itself_off(monkeypatch):
    from executorch.exir.backend import backend_api

    later = "retracing", "unchanged", "checks"

    def names():
        return [module.__name__.rpartition(".")[2] for module in fitting.__wrapped__()]

    assert names() == ["codegen", "decomposing", "idle_work", "growth", *later]
    monkeypatch.setattr(backend_api, "_create_partitions_in_graph_module", lambda module: None)
    monkeypatch.delattr(HistogramObserver, "_non_linear_param_search")
    assert names() == ["codegen", "decomposing", *later]


@pytest.mark.extras
def test_each_pattern_that_is_not_traced_has_the_op_that_was_looked_for():
    for _, op, patterns, name in import_module("hetq.upstream.shortcuts.idle_work").TRACED:
        graphs = [pattern.graph for pattern in getattr(patterns, name)()]
        assert graphs
        assert all(op in {getattr(n.target, "__name__", "") for n in g.nodes} for g in graphs)


def test_a_worker_reads_the_same_table_of_edge_operators():
    table = "__import__('sys').modules['executorch.exir.dialects.edge._ops']._edge_dialect_info"
    import_module("executorch.exir")
    assert shared_workers().submit(eval, table).result() == eval(table) != {}


def test_a_replay_from_a_waypoint_gives_the_float_models_values(cold_cache):
    blocks = nn.ModuleList(nn.Linear(1024, 1024) for _ in range(3))

    def forward(m, x):
        x = x.transpose(1, 2) * 2  # so that the stream is not contiguous
        for block in m.blocks:
            x = x + block(x).relu()
        return x

    module, data = Net(forward, blocks=blocks), [(torch.randn(1, 1024, 512),) for _ in range(2)]
    with hetq.open((module, data[0]), data, plan()) as project:
        engine = project._now.engine
        engine.calibrate(ALWAYS)
        blob, place = engine.samples.waypoints[1]
        assert list(blob[place]) == ["add", "add_1"]
        [[value]] = replayed(engine.stored, engine.samples, ["linear_2"], [1])
    with torch.no_grad():
        x = data[1][0].transpose(1, 2) * 2
        for block in blocks[:2]:
            x = x + block(x).relu()
        torch.testing.assert_close(value, blocks[2](x))
