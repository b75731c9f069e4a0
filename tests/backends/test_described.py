import pytest
import torch
from support import TARGETS, Net, cnn, kinds, samples, transformer
from torch import nn

import hetq


def opened(made, scheme=None, **options):
    npu = {"backend": "described", "quantization": scheme, "options": options}
    plan = {"targets": {"npu": npu, "cpu": TARGETS["float"]}, "default": "cpu"}
    project = hetq.open(made, samples(made[1]), plan)
    project.place_selection("npu", [node.name for node in project.graph.ops])
    return project


def test_it_is_simulated_and_never_written(tmp_path):
    with opened(cnn()) as project:
        assert not project.predict().deployable
        checked, built = project.verify(), project.build(tmp_path / "out.pte")
        project.place_selection("cpu", list(checked.nodes))
        assert project.verify().pte
    assert checked.ok and checked.pte is None and len(checked.delegates) == 1
    assert "npu is not deployable" in kinds(checked)["not-deployable"].message
    assert checked.accuracy.measured_on == "simulated" and 25 < checked.accuracy.sqnr_db < 55
    assert not built.ok and not list(tmp_path.iterdir())


def test_each_limit_turns_an_op_down_with_its_reason():
    def forward(m, x):
        x = m.wide(m.big(m.fine(x))).sigmoid()
        return x.view(1, 2, 16, 4, 4), x.argmax(1)

    parts = {"fine": (3, 4, 3), "big": (4, 4, 5), "wide": (4, 32, 1)}
    module = Net(forward, **{name: nn.Conv2d(*sizes) for name, sizes in parts.items()})
    limits = {"ops": "aten.conv2d.default, view, argmax", "max_kernel": 3, "max_channels": 16}
    with opened((module, (torch.randn(1, 3, 10, 10),)), **limits) as project:
        nodes = project.lower().nodes
    assert [name for name, node in nodes.items() if node.actual == "npu"] == ["conv2d"]
    assert "conv2d needs 5, and max_kernel is 3" in nodes["conv2d_1"].reason
    assert "conv2d needs 32, and max_channels is 16" in nodes["conv2d_2"].reason
    assert "lists no sigmoid operator" in nodes["sigmoid"].reason
    assert "view needs 5, and max_rank is 4" in nodes["view"].reason
    assert "lists no int64 tensors" in nodes["argmax"].reason


def test_an_op_that_it_lists_is_taken_with_all_its_parts():
    made = transformer()
    with hetq.open(made) as project:
        names = [node.op for node in project.graph.ops if node.op.startswith("aten.")]
    with opened(made, "a16w8", ops=names) as project:
        result = project.verify()
    assert {node.actual for node in result.nodes.values()} == {"npu"}
    assert len(result.delegates) == 1 and result.accuracy.sqnr_db > 45


def test_a_bad_description_is_refused():
    with pytest.raises(hetq.InputError, match="max_kernel"):
        opened(cnn(), max_kernel=0)


@pytest.mark.parametrize("groups", [1, 2])
def test_a_transposed_convolution_has_a_scale_for_each_output_channel_of_a_group(groups):
    made = nn.ConvTranspose2d(4, 6, 2, groups=groups).eval(), (torch.randn(1, 4, 4, 4),)
    with opened(made, ops=["conv_transpose2d"]) as project:
        result = project.verify()
    [node] = result.nodes.values()
    assert len(node.input_qparams["weight"].scales) == 6 // groups
    assert node.actual == "npu" and result.accuracy.sqnr_db > 30
