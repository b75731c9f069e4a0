"""Failures are traced to the user's ops."""

import io
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from support import Net, cnn, kinds, plan, samples, stock_quantized, transformer
from torch import nn

import hetq
from hetq.backends import registry
from hetq.plan import Target


@pytest.fixture
def faulty(monkeypatch):
    """Opens a model whose middle is on a faulty backend."""
    monkeypatch.setattr(registry, "_from_files", {})
    registry.register_file(Path(__file__).with_name("faulty_backends.py"))

    def opened(backend, **options):
        middle = nn.Sequential(nn.Linear(8, 8), nn.Sigmoid(), nn.Linear(8, 8), nn.ReLU())
        module = Net(
            lambda m, x: m.last(m.middle(m.first(x))),
            first=nn.Linear(8, 8),
            middle=middle,
            last=nn.Linear(8, 4),
        )
        targets = {"cpu": {"backend": "xnnpack"}, "npu": {"backend": backend, "options": options}}
        rules = [{"target": "npu", "modules": ["middle"]}]
        return hetq.open(
            (module, (torch.randn(4, 8),)),
            "example",
            plan={"targets": targets, "default": "cpu", "rules": rules},
        )

    return opened


def reproduce(project, finding, folder):
    zipfile.ZipFile(io.BytesIO(project.reproducer(finding))).extractall(folder)
    assert "hetq" not in (folder / "reproduce.py").read_text()
    return subprocess.run([sys.executable, folder / "reproduce.py"], capture_output=True, text=True)


def test_an_exception_moves_only_the_op_that_causes_it(faulty, tmp_path):
    with faulty("raises") as project:
        result = project.verify()
        finding = kinds(result)["backend-raised"]
        assert "no table for this curve" in reproduce(project, finding, tmp_path).stderr
    assert finding.nodes == ("sigmoid",)
    assert "no table for this curve" in result.nodes["sigmoid"].reason
    assert [result.nodes[n].actual for n in ("linear_1", "sigmoid", "linear_2")] == [
        "npu",
        "cpu",
        "npu",
    ]
    assert result.ok


def test_a_failure_ends_with_its_cause_and_keeps_its_files_and_lines(faulty, tmp_path):
    sdk = str(tmp_path / "sdk")
    with faulty("needs-sdk", sdk=sdk) as project:
        detail = kinds(project.verify())["backend-raised"].detail
        assert re.search(r'faulty_backends.py", line \d+, in misbehave', detail)
        Path(sdk).touch()
        torch.manual_seed(0)
        with faulty("needs-sdk", sdk=sdk) as reopened:
            assert reopened.lower().nodes["sigmoid"].actual == "npu"
        assert project.verify().nodes["sigmoid"].actual == "npu"


def test_a_backend_is_not_blamed_for_a_shortcut(faulty):
    with faulty("meets-a-shortcut") as project:
        assert project.lower().nodes["sigmoid"].actual == "npu"


def test_a_backend_is_not_blamed_for_an_exception_in_hetq(faulty):
    with faulty("breaks-hetq") as project:
        found = kinds(project.lower())
    assert "backend-raised" not in found
    assert "hetq itself raised AttributeError" in found["hetq-fault"].message


def test_a_hook_that_does_not_fit_is_an_error(faulty):
    with faulty("has-a-stale-hook") as project:
        worst = project.lower().findings[0]
    assert (worst.severity, worst.kind) == ("error", "hetq-fault")
    assert "basename takes other arguments" in worst.message


def test_a_target_that_raises_on_everything_is_an_error():
    options = {"target": "ethos-u55-128", "memory_mode": "Dedicated_Sram_384KB"}
    the_plan = {"targets": {"npu": {"backend": "ethos-u", "options": options}}, "default": "npu"}
    with hetq.open(
        (nn.Conv2d(2, 2, 1), (torch.randn(1, 2, 3, 3),)), "example", the_plan
    ) as project:
        result = project.verify()
    assert result.pte is None
    assert "nothing to run" in result.findings[0].message


@pytest.mark.parametrize(
    ("backend", "kind"), [("aborts", "backend-crashed"), ("hangs", "backend-hung")]
)
@pytest.mark.extras
def test_a_lost_worker_is_traced_to_the_op_and_the_rest_shows(faulty, monkeypatch, backend, kind):
    with faulty(backend) as project:
        if backend == "hangs":
            monkeypatch.setenv("HETQ_TIMEOUT", "15")
        result = project.verify()
        worst = result.findings[0]
        assert (worst.severity, worst.kind, worst.nodes) == ("error", kind, ("sigmoid",))
        assert backend == "hangs" or "table overflow" in worst.detail
        assert result.pte is None
        assert all(node.delegate is not None for node in result.nodes.values())
        monkeypatch.delenv("HETQ_TIMEOUT", raising=False)
        project.edit(worst.fixes[0].plan)
        assert project.verify().ok


def test_a_miscompile_is_traced_to_the_op_and_never_written(faulty, tmp_path):
    output = tmp_path / "model.pte"
    output.write_bytes(b"earlier")
    with faulty("corrupts") as project:
        worst = project.build(output).findings[0]
        assert (worst.kind, worst.nodes) == ("miscompile", ("sigmoid",))
        assert output.read_bytes() == b"earlier"
        assert float(reproduce(project, worst, tmp_path).stdout.split()[-2]) < 10
        project.edit(worst.fixes[0].plan)
        assert project.build(output).ok


def test_lost_accuracy_fails_where_it_is_lost_and_the_fix_restores_it():
    def forward(m, x):
        return m.last((m.first(x) + m.offset) - m.offset)

    module = Net(
        forward, first=nn.Linear(8, 8), last=nn.Linear(8, 8), offset=torch.arange(8.0) * 300
    )
    with hetq.open((module, (torch.randn(4, 8),)), plan=plan("tosa")) as project:
        worst = project.verify().findings[0]
        assert worst.kind == "low-accuracy"
        assert "sub" in worst.nodes
        assert [fix.label for fix in worst.fixes] == [
            "Keep in float (float)",
            "Go to 16 bits (tosa16)",
        ]
        project.edit(worst.fixes[0].plan)
        assert project.plan.rules
        project.undo()
        assert not project.plan.rules


def test_the_plans_own_floor_counts():
    with hetq.open(cnn(), plan={**plan(), "require": {"min_sqnr_db": 90}}) as project:
        result = project.verify()
    assert not result.ok
    assert "require.min_sqnr_db" in result.findings[0].message


def test_a_kernel_that_refuses_its_input_is_named():
    module = Net(lambda m, x: torch.gather(m.f(x), 1, (x > 0).int()) + 1, f=nn.Linear(2, 2))
    with hetq.open((module, (torch.randn(3, 2),)), plan=plan("float")) as project:
        worst = project.verify().findings[0]
    assert (worst.kind, worst.nodes) == ("will-not-run", ("gather",))
    assert "int64" in worst.detail


def test_what_splits_a_region_is_named_and_each_fallback_has_a_reason():
    with hetq.open(transformer(), plan=plan() | {"rewrites": False}) as project:
        result = project.lower()
    assert "layer_norm ×2" in kinds(result)["split-region"].message
    assert "has no native_layer_norm operator" in result.nodes["layer_norm"].reason
    assert "scaled_dot_product_attention" in kinds(result)["partly-delegated"].nodes


def test_an_island_offers_to_join_its_neighbour():
    with hetq.open(cnn(), plan=plan()) as project:
        project.place("tosa", nodes=["add_"])
        island = kinds(project.lower())["island"]
        project.edit(island.fixes[0].plan)
        assert island.nodes == ("add_",)
        assert len(project.lower().delegates) == 1


@pytest.mark.parametrize(
    ("quantized_for", "target", "reason"),
    [("xnnpack", "cpu", None), ("tosa", "cpu", "bias"), ("xnnpack", "tosa", "quantiz")],
)
def test_a_model_that_is_quantized_already_is_shown_and_explained(quantized_for, target, reason):
    module, example = cnn()
    backend = registry.adapter(Target(backend=quantized_for)).create()
    quantized = stock_quantized(module, example, samples(example), backend.quantizer())
    with hetq.open(torch.export.export(quantized, example), plan=plan(target)) as project:
        result = project.verify()
        assert any(node.qparams and node.qparams.axis == 0 for node in project.graph.ops)
    conv = result.nodes["conv2d"]
    assert conv.qparams.dtype == "int8"
    assert "no-data" not in kinds(result)
    if reason is None:
        assert (conv.actual, len(result.delegates), result.ok) == ("cpu", 1, True)
    else:
        assert conv.actual == "portable"
        assert reason in conv.reason
        assert "dangling-qdq" in kinds(result)
