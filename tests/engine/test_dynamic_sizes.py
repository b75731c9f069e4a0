"""What the stock flow builds, hetq builds: right at sizes that it was not calibrated on."""

import pytest
import torch
from support import TARGETS, Net, kinds, on_runtime, plan, sqnr, transformer
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import hetq


def built(net, shape, the_plan, sizes=None):
    data = [(torch.randn(shape),) for _ in range(64)]
    with hetq.open((net, data[0], ((sizes,),)) if sizes else (net, data[0]), data, the_plan) as p:
        result = p.verify()
    assert result.pte, result.findings[0]
    return result


def closeness(net, result, shape):
    run, data = on_runtime(result.pte), [torch.randn(shape) for _ in range(4)]
    return sqnr(torch.cat([net(x) for x in data]), torch.cat([run(x)[0] for x in data]))


SEQUENCES = {
    "split": lambda m, x: m.b(torch.mul(*torch.cat([m.a(x), x], -1).split(16, -1))),
    "table": lambda m, x: m.b(m.a(x) + m.table[: x.shape[1]]),
    "padded": lambda m, x: m.b(F.pad(m.a(x), (0, 0, 2, 0))[:, 1:]),
    "resized": lambda m, x: m.b(F.interpolate(m.a(x)[None], scale_factor=(2.0, 1.0))[0]),
    "expanded": lambda m, x: m.b(m.a(x)[:, :1].expand(-1, x.shape[1], -1) + x),
}


@pytest.mark.parametrize("cut", [False, True], ids=["whole", "cut"])
@pytest.mark.parametrize("name", SEQUENCES)
@pytest.mark.extras
def test_ops_on_a_dynamic_length(name, cut):
    net = Net(SEQUENCES[name], a=nn.Linear(16, 16), b=nn.Linear(16, 4), table=torch.randn(40, 16))
    the_plan = plan("cpu", float=["b"]) if cut else plan()
    result = built(net, (1, 7, 16), the_plan, {1: Dim("t", min=2, max=24)})
    assert all(closeness(net, result, (1, length, 16)) > 25 for length in (2, 11, 24))


def test_attention_of_any_length_and_batch():
    net, _ = transformer()
    sizes = {0: Dim("n", min=1, max=3), 1: Dim("t", min=2, max=20)}
    wrapped = Net(lambda m, x: m.a(x), a=net.a)
    result = built(wrapped, (2, 6, 16), plan(), sizes)
    assert all(closeness(wrapped, result, (*size, 16)) > 25 for size in ((1, 2), (3, 20), (1, 13)))


SELECTIONS = {
    "a mask after a cut": (lambda m, x: m.b(m.a(x)[x[:, 1] < 0.3]), plan("float", cpu=["a"])),
    "a mask before a cut": (
        lambda m, x: m.b(m.a(x[x[:, 0] > -0.5]).relu()).relu(),
        plan("cpu", float=["b"]),
    ),
    "two masks": (
        lambda m, x: torch.cat([m.a(x[x[:, 0] > -1]).relu(), m.b(x[x[:, 1] > -1])]),
        plan("float", dynamic=["b"]),
    ),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_sizes_that_depend_on_the_data_cross_targets(name):
    function, the_plan = SELECTIONS[name]
    net = Net(function, a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    assert closeness(net, built(net, (14, 8), the_plan), (14, 8)) > 25


def test_a_size_that_depends_on_the_data_follows_an_npu():
    net = Net(SELECTIONS["a mask after a cut"][0], a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    result = built(net, (14, 8), plan("cpu", u85=["a"]))
    assert (result.nodes["linear"].actual, result.accuracy.sqnr_db > 25) == ("u85", True)


def test_a_fused_op_cut_off_from_a_target_that_leaves_it_to_portable_kernels():
    net = Net(lambda m, x: m.b(F.relu6(m.a(x))), a=nn.Conv2d(3, 6, 1), b=nn.Conv2d(6, 4, 3))
    the_plan = plan("mcu", cpu=["a"]) | {"targets": TARGETS | {"mcu": {"backend": "cortex-m"}}}
    assert built(net, (1, 3, 6, 6), the_plan).accuracy.sqnr_db > 25


@pytest.mark.parametrize("default", ["float", "cpu"])
def test_a_delegate_that_will_not_load_gives_up_the_op_to_blame(default):
    first = nn.Sequential(nn.Conv2d(2, 5, 1), nn.ZeroPad2d((0, 1, 2, 0)))
    net = Net(lambda m, x: m.b(m.a(x)), a=first, b=nn.Conv2d(5, 3, 2))
    result = built(net, (1, 2, 5, 5), plan(default, cpu=["a"], float=["b"]))
    assert kinds(result)["delegate-failed"].nodes == ("pad",)
    assert result.nodes["conv2d"].actual == "cpu"
    assert closeness(net, result, (1, 2, 5, 5)) > 25


def test_a_model_from_torchaos_quantize_keeps_its_4_bit_weights():
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

    net = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128)).eval()
    quantize_(net, Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(64)))
    result = built(net, (2, 128), plan())
    assert closeness(net, result, (2, 128)) > 25
    assert len(result.pte) < 2 * 128 * 256 * 0.7
