"""The search for size and for accuracy, and within blocks, against plans that are really built."""

import itertools

import pytest
import torch
from support import TARGETS, Net, samples
from torch import nn

import hetq
from hetq.search import blocks

SIZES = {
    "targets": {
        "w8": TARGETS["dynamic"],
        "w4": {"backend": "xnnpack", "quantization": "int4-grouped"},
    },
    "default": "w8",
}


@pytest.mark.extras
def test_both_goals_match_an_exhaustive_search():
    layers = [nn.Linear(a, b) for a, b in itertools.pairwise((256, 512, 128, 256))]
    example = (torch.randn(8, 256),)
    with hetq.open((nn.Sequential(*layers).eval(), example), samples(example, 3), SIZES) as project:
        table = []
        for targets in itertools.product(SIZES["targets"], repeat=3):
            rules = [{"target": t, "modules": [str(n)]} for n, t in enumerate(targets)]
            result = project.try_plan(SIZES | {"rules": rules})
            table.append((result.pte_bytes, result.accuracy.sqnr_db))
        floor = sorted(db for _, db in table)[4] - 0.3
        smallest = project.auto(minimize="size", min_sqnr_db=floor)
        limit = sorted(table)[4][0] + 2000
        best = project.auto(minimize="error", max_pte_bytes=limit)
    assert smallest.met and best.met
    assert smallest.result.pte_bytes <= 1.01 * min(size for size, db in table if db >= floor)
    assert best.result.accuracy.sqnr_db >= max(db for size, db in table if size <= limit) - 0.3
    assert len(best.result.pte) <= limit
    assert len(smallest.result.pte) in [each.nbytes for each in smallest.candidates]


def test_the_least_error_needs_a_size():
    example = (torch.randn(2, 4),)
    with (
        hetq.open((nn.Linear(4, 4), example), plan=SIZES) as project,
        pytest.raises(hetq.InputError, match="limit on the size"),
    ):
        project.auto(minimize="error")


@pytest.mark.extras
def test_only_the_fragile_layer_of_a_block_moves(monkeypatch):
    monkeypatch.setattr(blocks, "MOST_BLOCKS", 2)
    pairs = {name: nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128)) for name in "ab"}
    net, example = Net(lambda m, x: m.b(m.a(x)), **pairs), (torch.randn(8, 128),)
    net.b[1].weight.data[:, ::32] *= 6
    net.b[0].weight.data[::32] /= 6
    with hetq.open((net, example), samples(example, 1), SIZES) as project:
        assert len(project.sensitivity().blocks) == 2
        wanted = SIZES | {"default": "w4", "rules": [{"target": "w8", "modules": ["b.1"]}]}
        known = project.try_plan(wanted)
        found = project.auto(minimize="size", min_sqnr_db=known.accuracy.sqnr_db - 0.3)
    assert [n.module for n in found.result.nodes.values() if n.actual == "w8"] == ["b.1"]


@pytest.mark.extras
def test_a_language_model_is_searched_by_its_kl(tmp_path):
    import tokenizers
    import transformers

    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    bare = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(letters)}, []))
    bare.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=bare).save_pretrained(tmp_path)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=256, num_hidden_layers=1, initializer_range=0.1, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    (text := tmp_path / "text.txt").write_text(" ".join(str(n**3) for n in range(60)))
    with hetq.open(f"llm:{tmp_path},context=64", text, SIZES) as project:
        large, small = (project.try_plan(SIZES | {"default": name}) for name in ("w8", "w4"))
        found = project.auto(minimize="size", max_kl=(most := small.accuracy.kl / 2))
    assert found.met and found.result.accuracy.kl <= most
    assert small.pte_bytes < found.result.pte_bytes < 0.95 * large.pte_bytes
