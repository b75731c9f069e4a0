"""A transformer is lowered in sections, which nobody can tell from its program."""

import pytest
import torch
from support import Counting, Net, on_runtime, plan, sqnr
from test_exports import run_script
from torch import nn
from torch.nn import functional as F

import hetq
from hetq.backends.xnnpack import Xnnpack
from hetq.compile.rewrites.masks import AGAIN

LENGTH, WIDTH = 6, 16
MASKS = {
    "given": lambda keep: (keep > 0)[:, None, None, :].expand(1, 1, LENGTH, LENGTH),
    "causal": lambda keep: torch.arange(LENGTH)[:, None] >= torch.arange(LENGTH),
    "idle": lambda keep: (torch.arange(LENGTH) >= 0).expand(LENGTH, LENGTH),
}


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.mlp = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, mask):
        normed = self.first(x)
        heads = (f(normed).view(1, -1, 2, 8).transpose(1, 2) for f in (self.q, self.k, self.v))
        x = x + F.scaled_dot_product_attention(*heads, mask).transpose(1, 2).flatten(2)
        return x + self.mlp(self.second(x)).relu()


def encoder(kind):
    def forward(m, x, keep):
        mask = MASKS[kind](keep)
        for layer in m.layers:
            x = layer(x, mask)
        return x

    keep = [(torch.arange(LENGTH) <= n).float()[None] for n in range(1, 5)]
    data = [(torch.randn(1, LENGTH, WIDTH), each) for each in keep]
    return Net(forward, layers=nn.ModuleList(Layer() for _ in range(4))), data


@pytest.mark.parametrize("mask", MASKS)
def test_sections_give_the_program_of_the_whole_region(mask, monkeypatch):
    net, data = encoder(mask)
    with hetq.open((net, data[0]), data, plan(), executor=(counting := Counting())) as project:
        result = project.verify()
        assert len(counting.lowered) == 8
        assert result.boundaries == ()
        left = {node.op for node in result.nodes.values() if node.fell_back}
        assert mask == "given" or left == {"aten.layer_norm.default"}
        monkeypatch.setattr(Xnnpack, "never_takes", frozenset())
        whole = project.verify()
        assert len(counting.lowered) == 9
    assert len(result.delegates) <= len(whole.delegates)
    assert portable_calls(result.pte) <= portable_calls(whole.pte)
    for sample in data:
        assert sqnr(net(*sample), on_runtime(result.pte)(*sample)[0]) > 28
    assert result.accuracy.sqnr_db > whole.accuracy.sqnr_db - 0.5


def test_a_mask_that_each_layer_makes_anew_is_made_once():
    def forward(m, x, keep):
        for layer in m.layers:
            x = layer(x, torch.where(keep > 0, m.bias, -1e30))
        return layer(x, torch.where(keep > 0, m.bias, 0))

    net, data = encoder("given")
    net = Net(forward, layers=net.layers[:2], bias=torch.randn(LENGTH, LENGTH))
    with hetq.open((net, data[0]), data, plan("float")) as project:
        result = project.verify()
    merged = [name for name, node in result.nodes.items() if AGAIN in node.changes]
    assert [name for name in merged if "where" in name] == ["where_1"]
    assert sqnr(net(*data[1]), on_runtime(result.pte)(*data[1])[0]) > 100


def portable_calls(pte):
    from executorch.exir._serialize._program import deserialize_pte_binary

    [method] = deserialize_pte_binary(pte).program.execution_plan
    return sum(hasattr(each.instr_args, "op_index") for each in method.chains[0].instructions)


def test_an_edit_lowers_only_its_own_layer_and_ends_in_the_cold_builds_bytes(cold_cache):
    net, data = encoder("given")
    with hetq.open((net, data[0]), data, plan(), executor=(counting := Counting())) as project:
        project.verify()
        counting.lowered.clear()
        project.place("dynamic", modules=["layers.2"])
        warm, final = project.verify(), project.plan
        lowered = {unit for region in counting.lowered for unit in region.units}
        assert lowered == project.graph.modules["layers.2"]
        assert {span.region for span in project.costs().spans} == set(range(5))
    cold_cache()
    with hetq.open((net, data[0]), data, final) as project:
        assert project.verify().pte == warm.pte is not None


@pytest.mark.extras
@pytest.mark.parametrize("mask", ["given", "causal"])
def test_the_exported_script_joins_sections_into_the_same_bytes(mask, tmp_path):
    net, data = encoder(mask)
    with hetq.open((net, data[0]), data, plan()) as project:
        assert run_script(project, tmp_path) == project.verify().pte
