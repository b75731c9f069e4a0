"""What leaves hetq: the script, the tables and the ETRecord, and the gate and the comparison."""

import csv
import io
import json
import re
import subprocess
import sys

import pytest
import torch
from support import TARGETS, Block, Net, kinds, samples
from torch import nn
from typer.testing import CliRunner

import hetq
from hetq.cli.commands import app
from hetq.export.tables import placement_csv, qparams_csv
from hetq.results.comparison import compare

MODULE = "=cmd|'a\"\n<script>"
TARGET = "=1+1 '''\"\n</script>"
WITHOUT_HETQ = """
import runpy, sys
for name in ("hetq", "pydantic", "xxhash", "platformdirs", "jinja2", "typer"):
    sys.modules[name] = None
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(scope="module")
def project():
    torch.manual_seed(0)
    parts = {"stem": nn.Conv2d(3, 8, 3), "block": Block(), "head": nn.Linear(8, 4)}
    net = Net(
        lambda m, x: m.head(getattr(m, MODULE)(m.block(m.stem(x))).mean((2, 3))),
        **parts,
        **{MODULE: nn.Conv2d(8, 8, 1, bias=False)},
    )
    example = (torch.randn(1, 3, 8, 8),)
    targets = {"cpu": TARGETS["cpu"], "npu": TARGETS["u85"], TARGET: TARGETS["float"]}
    plan = {
        "targets": targets,
        "default": "cpu",
        "rules": [{"target": "npu", "modules": ["block"]}],
    }
    with hetq.open((net, example), samples(example), plan) as project:
        project.place(TARGET, modules=["head"])
        yield project


def run_script(project, folder, hidden=WITHOUT_HETQ):
    """The bytes that the exported script builds."""
    for name, content in project.export("script", "build").items():
        (folder / name).write_bytes(content)
    command = [sys.executable, "-c", hidden, "build.py"]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert not run.returncode, run.stderr[-3000:]
    return (folder / "build.pte").read_bytes()


def test_a_short_script_rebuilds_the_same_bytes_where_hetq_cannot_be_imported(project, tmp_path):
    result = project.verify()
    assert {delegate.target for delegate in result.delegates} == {"cpu", "npu", TARGET}
    assert run_script(project, tmp_path) == result.pte
    text = (tmp_path / "build.py").read_text()
    assert len(text.splitlines()) <= 300 and not re.search(r"\b(exec|eval)\b|import hetq", text)


def test_executorch_reads_the_etrecord_and_its_handles_lead_to_the_ops(project, tmp_path):
    from executorch.devtools.etrecord import parse_etrecord

    (tmp_path / "record").write_bytes(project.export("etrecord")["model.etrecord"])
    record = parse_etrecord(str(tmp_path / "record"))
    graph = record.edge_dialect_program.graph
    ops = {node.meta.get("debug_handle"): str(node.target) for node in graph.nodes}
    held = [each for each in record._debug_handle_map["forward"].values() if isinstance(each, list)]
    assert [sum("convolution" in ops[handle] for handle in each) for each in held] == [1, 2, 1, 0]


def test_tables_hold_every_op_and_scale_and_names_stay_text(project):
    result = project.verify()
    rows = {row["node"]: row for row in csv.DictReader(io.StringIO(placement_csv(result)))}
    assert list(rows) == list(result.nodes)
    assert rows["linear"]["actual"] == f"'{TARGET}"
    assert rows["conv2d_3"]["module"] == f"'{MODULE}"
    scales = [
        float(row["scale"])
        for row in csv.DictReader(io.StringIO(qparams_csv(result)))
        if row["tensor"] == "stem.weight"
    ]
    assert scales == list(result.nodes["conv2d"].input_qparams["stem.weight"].scales)


def test_each_requirement_fails_by_name_and_passes_at_its_limit(project):
    result, plan = project.verify(), project.plan.to_dict()
    limits = {"max_delegates": len(result.delegates), "max_pte_bytes": len(result.pte)}
    assert project.try_plan(plan | {"require": limits | {"no_fallback": ["npu"]}}).pte == result.pte
    failed = project.try_plan(plan | {"require": {key: n - 1 for key, n in limits.items()}})
    assert failed.pte is None
    assert "require.max_delegates" in kinds(failed)["too-many-delegates"].message
    assert "require.max_pte_bytes" in kinds(failed)["too-large"].message


def test_a_comparison_lists_the_ops_that_moved_and_leaves_the_plan_alone(project):
    plan = project.plan
    other = project.try_plan(plan.model_copy(update={"rules": plan.rules[:1]}))
    found = compare(project.verify(), other)
    assert [(move.node, move.first, move.second) for move in found.moves] == [
        ("linear", TARGET, "cpu")
    ]
    assert ("Delegates", "4", "3", "-1") in found.measures
    assert project.plan is plan


def test_check_exits_with_1_on_a_forbidden_fallback_and_diff_shows_the_move(tmp_path):
    net = Net(lambda m, x: m.a(x).cumsum(1), a=nn.Linear(4, 4))
    model, first, second = (str(tmp_path / name) for name in ("m.pt2", "a.json", "b.json"))
    torch.export.save(torch.export.export(net, (torch.randn(1, 4),)), model)
    plan = {"targets": TARGETS, "default": "cpu", "require": {"no_fallback": ["cpu"]}}
    (tmp_path / "a.json").write_text(json.dumps(plan))
    (tmp_path / "b.json").write_text(json.dumps(plan | {"default": "float"}))
    run = CliRunner().invoke(app, ["check", model, "--plan", first])
    assert run.exit_code == 1
    assert "require.no_fallback names cpu" in run.output
    assert "cumsum" in run.output
    run = CliRunner().invoke(app, ["diff", first, second, model])
    assert run.exit_code == 0
    assert "cpu → float (1): linear" in run.output
