"""Models that torchao's `quantize_` has prepared, judged against the module in eager PyTorch."""

import csv
import io

import pytest
import torch
from support import Net, kinds, on_runtime, plan, samples, sqnr
from torch import nn
from torchao.quantization import (
    Int8DynamicActivationIntxWeightConfig,
    Int8WeightOnlyConfig,
    IntxWeightOnlyConfig,
    MappingType,
    PerGroup,
    quantize_,
)

import hetq
from hetq.export.tables import qparams_csv

DYNAMIC = Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32))
WEIGHTS = IntxWeightOnlyConfig(torch.int4, PerGroup(32), mapping_type=MappingType.ASYMMETRIC)


def mlp(config=DYNAMIC):
    """Only `b` is quantized."""
    layers = {"a": nn.Linear(16, 64), "b": nn.Linear(64, 48), "c": nn.Linear(48, 8)}
    net = Net(lambda m, x: m.c(m.b(m.a(x).relu()).relu()), **layers)
    quantize_(net, config, lambda _, name: name == "b")
    return net, (torch.randn(1, 3, 16),)


def test_a_module_its_program_and_its_file_open_alike(tmp_path):
    net, example = mlp()
    program = torch.export.export(net, example)
    torch.export.save(program, tmp_path / "model.pt2")
    before, graphs = str(program), []
    for source in ((net, example), program, tmp_path / "model.pt2"):
        with hetq.open(source) as project:
            graphs.append(dict(project.graph.nodes))
    assert graphs[0] == graphs[1] == graphs[2]
    assert str(program) == before
    grid = graphs[2]["dequantize_affine_1"].qparams
    assert (grid.block, grid.axis, grid.qmin, grid.qmax) == ((1, 32), None, -8, 7)
    assert grid.scales == tuple(net.b.weight.scale.flatten().tolist())


def test_the_float_rest_is_quantized_around_a_layer_that_stays(tmp_path):
    net, example = mlp()
    torch.export.save(torch.export.export(net, example), tmp_path / "model.pt2")
    with hetq.open(tmp_path / "model.pt2", plan=plan()) as project:
        assert "no-data" in kinds(project.predict(wait=False))
        project.set_data([example, *samples(example)])
        result = project.verify()
    assert len(result.delegates) == 1
    assert sqnr(net(*example), on_runtime(result.pte)(*example)[0]) > 30
    assert result.nodes["linear"].input_qparams["a.weight"].qmax == 127
    assert result.nodes["linear_2"].input_qparams["c.weight"].qmax == 127
    rows = csv.DictReader(io.StringIO(qparams_csv(result)))
    scales = [float(row["scale"]) for row in rows if row["block"] == "1x32"]
    assert scales == net.b.weight.scale.flatten().tolist()


@pytest.mark.extras
def test_the_float_rest_goes_to_an_npu_which_hands_the_whole_layer_back():
    net, example = mlp()
    with hetq.open((net, example), samples(example), plan(tosa=["*"])) as project:
        result = project.verify()
    assert result.ok and result.accuracy.sqnr_db > 25
    assert {node.actual for node in result.nodes.values() if node.module == "b"} == {"cpu"}
    assert result.nodes["linear"].actual == result.nodes["linear_2"].actual == "tosa"


@pytest.mark.extras
@pytest.mark.parametrize(
    ("layer", "shape", "config", "target"),
    [
        (lambda: nn.Linear(64, 8), (3, 64), DYNAMIC, "plain"),
        (lambda: nn.Linear(64, 8), (3, 64), WEIGHTS, "cpu"),
        (lambda: nn.Linear(64, 8), (3, 64), Int8WeightOnlyConfig(), "cpu"),
        (lambda: nn.Conv2d(64, 4, 3), (1, 64, 5, 5), WEIGHTS, "cpu"),
        (lambda: nn.Embedding(20, 64), None, WEIGHTS, "cpu"),
        (lambda: nn.Embedding(20, 64), None, IntxWeightOnlyConfig(), "cpu"),
    ],
)
def test_a_layer_keeps_its_values_where_no_delegate_takes_its_form(layer, shape, config, target):
    net = nn.Sequential(layer()).eval()
    quantize_(net, config, lambda _, name: name == "0")
    example = (torch.randn(shape) if shape else torch.randint(20, (2, 3)),)
    with hetq.open((net, example), plan=plan(target)) as project:
        result = project.verify()
    assert sqnr(net(*example), on_runtime(result.pte)(*example)[0]) > 80
