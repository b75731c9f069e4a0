"""Real models from huggingface.co, on real photographs and sentences."""

import re
import subprocess
import sys
from itertools import islice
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


WITHOUT_HETQ = """
import sys, torch
sys.modules["hetq"] = None
from executorch.runtime import Runtime
import executorch.kernels.quantized
program = Runtime.get().load_program("model.pte")
calls = torch.load("inputs.pt")
torch.save([program.load_method("forward").execute(call)[0] for call in calls], "outputs.pt")
"""
REVIEWS = [
    "Dull.",
    "What a joy to watch",
    "The plot drags, the jokes misfire, and even the music seems bored by it all. " * 2,
    "A warm and clever story, told by a cast who plainly loved every minute of it. " * 4,
    "I wanted my money back before the first hour was over, and it only got worse. " * 8,
]


def test_a_sentiment_model_of_any_length_agrees_where_it_was_not_calibrated(models, tmp_path):
    from samples import sentences
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    module = AutoModelForSequenceClassification.from_pretrained(name).eval()
    tokenizer = AutoTokenizer.from_pretrained(name)

    def encoded(text):
        found = tokenizer(text, return_tensors="pt", truncation=True, max_length=128)
        return found["input_ids"], found["attention_mask"]

    data, unseen = list(map(encoded, islice(sentences(), 16))), list(map(encoded, REVIEWS))
    lengths = [ids.shape[1] for ids, _ in unseen]
    assert (lengths[0], lengths[-1]) == (4, 128)
    assert {ids.shape[1] for ids, _ in data}.isdisjoint(lengths)
    length = {1: torch.export.Dim("length", min=4, max=128)}
    with hetq.open((module, data[0], (length, length)), data, plan()) as project:
        assert project.build(tmp_path / "model.pte").ok
    torch.save(unseen, tmp_path / "inputs.pt")
    subprocess.run([sys.executable, "-c", WITHOUT_HETQ], cwd=tmp_path, check=True)
    for inputs, got in zip(unseen, torch.load(tmp_path / "outputs.pt"), strict=True):
        wanted = module(*inputs).logits
        assert wanted.argmax() == got.argmax()
        assert sqnr(wanted, got) > 15
