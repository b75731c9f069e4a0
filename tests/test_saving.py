"""Saved projects, and plans that meet a changed model."""

import json
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import hetq
from hetq.plan import load_plan
from hetq.plan.schema import json_schema
from hetq.saving import Keeper, Sources, file_of, recent

FIXTURES = Path(__file__).with_name("fixtures")
PLAN = {"targets": {name: {"backend": "portable"} for name in ("a", "b")}, "default": "a"}


class Layers(nn.Module):
    def __init__(self, *names):
        super().__init__()
        for name in names:
            self.add_module(name, nn.Linear(2, 2))

    def forward(self, x):
        for layer in self.children():
            x = layer(x) + x
        return x


def layers(*names):
    return Layers(*names).eval(), (torch.ones(1, 2),)


def kept(model, name="model.pt2", plan=None):
    project, sources = hetq.open(model, plan=plan or PLAN), Sources(name, plan=plan)
    keeper = Keeper(project, sources)
    keeper.resume()
    return project, keeper, lambda: keeper.save(sources)


@pytest.fixture(autouse=True)
def nothing_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("HETQ_DATA_DIR", str(tmp_path / "data"))


def test_the_published_schema_is_current():
    """Write it anew with `hetq.plan.schema.json_schema`."""
    assert (FIXTURES.parents[1] / "docs" / "plan.schema.json").read_text() == json_schema()


def test_version_1_files_still_open():
    plan = load_plan(FIXTURES / "plan-v1.json")
    assert plan.to_json() == (FIXTURES / "plan-v1.json").read_text()
    file_of("demo:digits").parent.mkdir(parents=True)
    shutil.copy(FIXTURES / "project-v1.json", file_of("demo:digits"))
    project, keeper, _ = kept("demo:digits", "demo:digits")
    assert (project.plan, keeper.notes, list(keeper.variants)) == (plan, [], ["first"])
    assert project.undo()
    assert project.plan == keeper.variants["first"]
    assert [saved.name for saved in recent()] == ["digits"]


def test_a_node_rule_survives_new_weights_but_never_lands_on_another_op():
    project = hetq.open(layers("one", "two", "three"), plan=PLAN)
    project.place("b", nodes=["linear_1", "add_1"])
    project.place("b", modules=["one", "three"])
    assert hetq.open(layers("one", "two", "three"), plan=project.plan).plan == project.plan
    with pytest.raises(hetq.InputError) as refusal:
        hetq.open(layers("new", "one", "two"), plan=project.plan)
    linear, add, module = str(refusal.value).splitlines()
    assert "'linear_1' was aten.linear.default in two" in linear
    assert "That op is now 'linear_2'" in linear
    assert "'add_1' was" in add
    assert "no module matches 'three'" in module


def test_a_saved_project_keeps_what_still_fits_a_changed_model_and_lists_the_rest():
    project, _, save = kept(layers("one", "two"))
    project.place("b", modules=["one"])
    project.place("b", nodes=["linear_1"])
    save()
    changed, keeper, _ = kept(layers("new", "one", "two"))
    assert changed.plan.to_dict()["rules"] == [{"target": "b", "modules": ["one"]}]
    assert "'linear_1' was" in keeper.notes[0]
    assert list(keeper.variants.values()) == [project.plan]
    assert hetq.open(layers("one", "two"), plan=PLAN).plan.rules == ()


def test_a_write_that_runs_out_of_room_says_so_and_leaves_the_last_save_whole():
    project, keeper, save = kept(layers("one", "two"))
    project.place("b", modules=["one"])
    save()
    saved = project.plan
    project.place("b", modules=["two"])
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        save()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert "Cannot write" in keeper.problem
    assert kept(layers("one", "two"))[0].plan == saved
    save()
    assert keeper.problem is None


def test_a_plan_file_that_changed_meanwhile_is_one_undo_from_the_saved_plan(tmp_path):
    (file := tmp_path / "plan.json").write_text(json.dumps(PLAN))
    project, _, save = kept(layers("one"), plan=str(file))
    project.place("b", modules=["one"])
    save()
    assert kept(layers("one"), plan=str(file))[0].plan == project.plan
    file.write_text(json.dumps(PLAN | {"default": "b"}))
    again = kept(layers("one"), plan=str(file))[0]
    assert again.plan == load_plan(file)
    assert again.undo()
    assert again.plan == project.plan


def test_a_project_saved_without_a_digest_of_its_graph_outlasts_another_model_of_its_name():
    file_of("demo:digits").parent.mkdir(parents=True)
    shutil.copy(FIXTURES / "project-v1.json", file_of("demo:digits"))
    kept(layers("one"), "demo:digits")[2]()
    project = kept("demo:digits", "demo:digits")[0]
    assert (project.plan, project.can_undo) == (load_plan(FIXTURES / "plan-v1.json"), True)


def test_data_comes_back_with_its_project_and_is_missed_aloud(tmp_path):
    torch.save(torch.ones(3, 2), data := tmp_path / "samples.pt")
    project, _, save = kept(layers("one"))
    project.place("b", modules=["one"])
    project.set_data(str(data))
    save()
    assert kept(layers("one"))[0].data_name == "samples.pt"
    data.unlink()
    assert project.undo() and project.redo() and project.data_name == "samples.pt"
    again, keeper, _ = kept(layers("one"))
    assert (again.data_name, again.plan) == (None, project.plan)
    assert "samples.pt" in keeper.notes[0]


def test_another_server_s_save_and_a_later_or_damaged_file_are_not_lost():
    (first, _, save_first), (_, second, save_second) = kept(layers("one")), kept(layers("one"))
    first.place("b", modules=["one"])
    save_first()
    save_second()
    assert list(second.variants.values()) == [first.plan]
    (file := file_of("model.pt2")).write_text('{"format": 2}')
    save_second()
    assert ("Upgrade" in second.problem, file.read_text()) == (True, '{"format": 2}')
    file.write_text("{")
    save_second()
    assert [damaged.read_text() for damaged in file.parent.glob("*.damaged")] == ["{"]


def test_diff_without_a_model_imports_no_torch(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(PLAN))
    (tmp_path / "b.json").write_text(json.dumps(PLAN | {"default": "b"}))
    code = "import sys; sys.modules['torch'] = None; from hetq.cli import main; main()"
    command = [sys.executable, "-c", code, "diff", "a.json", "b.json"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, '- default: "a"\n+ default: "b"\n'), run.stderr
