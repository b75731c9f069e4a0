"""Real models from huggingface.co, on real photographs and sentences."""

import re
from pathlib import Path

import pytest
import torch
from executorch.exir._serialize._program import deserialize_pte_binary
from support import on_runtime, plan, sqnr, stock_pte, stock_quantized

import hetq
from hetq.backends import registry
from hetq.plan import Target

pytestmark = pytest.mark.pretrained


@pytest.fixture
def models(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return __import__("models")


def delegate_ids(pte):
    return [d.id for d in deserialize_pte_binary(pte).program.execution_plan[0].delegates]


def measured(module, pte, data):
    run = on_runtime(pte)
    with torch.no_grad():
        return sqnr(torch.cat([module(*s) for s in data]), torch.cat([run(*s)[0] for s in data]))


def test_resnet_over_three_backends(models):
    the_plan = plan(u85=["layer1", "layer2"], tosa=["layer3"])
    with hetq.open(models.resnet18(), models.samples("resnet18", 16), the_plan) as project:
        result = project.verify()
    assert set(delegate_ids(result.pte)) == {"XnnpackBackend", "EthosUBackend", "TOSABackend"}
    assert result.accuracy.sqnr_db >= 30


def test_resnet_on_the_runtime_alone_and_as_the_stock_flow(models):
    (module, example), data = models.resnet18(), models.samples("resnet18", 16)
    with hetq.open((module, example), data, plan()) as project:
        whole = project.verify()
        project.place("float", modules=["layer3"])
        split = project.verify()
    assert measured(module, split.pte, data) == pytest.approx(split.accuracy.sqnr_db, abs=0.01)
    backend = registry.adapter(Target(backend="xnnpack")).create()
    quantized = stock_quantized(module, example, data, backend.quantizer())
    theirs = stock_pte(quantized, example, backend.partitioner())
    assert delegate_ids(whole.pte) == delegate_ids(theirs)
    assert whole.accuracy.sqnr_db == pytest.approx(measured(module, theirs, data), abs=0.5)


@pytest.mark.parametrize("name", ["vit", "distilbert"])
def test_each_op_that_leaves_the_npu_has_a_specific_reason(models, name):
    with hetq.open(getattr(models, name)(), models.samples(name, 2), plan()) as project:
        project.place_selection("u85", [node.name for node in project.graph.ops])
        result = project.lower()
    moved = [node for node in result.nodes.values() if node.actual != "u85"]
    assert len(moved) < len(result.nodes) / 2
    for node in moved:
        assert node.reason
        assert not re.search("no pattern|raised", node.reason), node
