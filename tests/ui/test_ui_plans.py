"""Boundaries, control flow, saving, variants and the exports, in the browser."""

import json
import shutil
import zipfile

import pytest
import torch
from playwright.sync_api import expect
from typer.testing import CliRunner
from ui_driver import HETQ, PATIENCE_MS, THREE_WAY, App, Server

import hetq
from hetq.cli import commands
from hetq.resources import resource

HOSTILE = "=1 \"'\n</script><img src=x onerror=alert(1)>"


def type_plan(app, plan):
    app.dock.get_by_label("The plan as text").fill(json.dumps(plan))
    app.button("Apply").click()
    app.settle()


def test_a_boundary_is_set_by_clicking_its_pill_and_undone(app):
    app.confirmed()
    reader, tensor = next(
        (id, tensor)
        for id, paint in app.table("paint").items()
        for tensor, label in paint.get("boundaries", {}).items()
        if "#" not in id and label in ("int", "dq→q")
    )
    rect = app.rect(reader)
    app.page.mouse.click(rect["x"] + rect["width"] / 2, rect["y"] - 9 * app.camera()["zoom"])
    expect(app.dialog).to_contain_text(f"Boundary at {tensor}")
    expect(app.dialog).to_contain_text("int8 · s ")
    app.button("float").click()
    expect(app.dialog.locator("dl").first).to_contain_text("Passes asfloat")
    assert app.plan()["boundaries"] == {tensor: "float"}
    app.press("Escape", "Control+z")
    assert "boundaries" not in app.plan()

    app.go("Boundaries")
    expect(app.dock.locator("tbody tr", has_text=tensor).first).to_contain_text("npu_bint8 · s ")
    app.button("integers").click()
    app.button("float").click()
    app.settle()
    assert (app.plan()["handoff"], app.plan()["quantized_io"]) == ("float", True)


def test_opening_an_arm_delegate_shows_its_rescales(app):
    app.confirmed()
    app.button("Edge").click()
    app.page.wait_for_function("document.querySelector('canvas').viewport.locate('delegate 1#1')")
    app.press("c")
    app.click("delegate 1#1", click_count=2)
    rescales = app.dock.locator(".rescales")
    for words in ("int8 → int32", "int32 → int8", "multiplier", "shift", "zero points"):
        expect(rescales).to_contain_text(words)


def test_two_tabs_stay_in_step_and_a_changed_plan_file_is_not_overwritten(app, chromium, tmp_path):
    other, file = App(chromium, app.url), tmp_path / "plan.json"
    app.go("Plan")
    type_plan(app, app.plan() | {"default": "gpu"})
    expect(app.dock.get_by_role("alert")).to_contain_text("unknown target 'gpu'")
    type_plan(app, app.plan() | {"rules": []})
    expect(other.target("npu_a")).to_contain_text("0 ops")
    other.press("Control+z")
    expect(app.dock.locator("textarea")).to_have_value(
        resource("assets/demo/digits/variants/three-way.json").read_text()
    )
    other.page.close()

    app.dock.get_by_label("Plan file").fill(str(file))
    app.button("Write the file").click()
    app.settle()
    assert json.loads(file.read_text()) == app.plan()
    file.write_text(theirs := json.dumps(app.plan() | {"handoff": "float"}))
    app.button("Write the file").click()
    expect(app.dialog).to_contain_text("changed on disk")
    assert file.read_text() == theirs
    app.button("Use the file's plan").click()
    app.settle()
    assert app.plan()["handoff"] == "float"
    app.open(plan=THREE_WAY)


def test_a_variant_is_compared_and_the_offline_report_keeps_names_as_text(app, chromium, tmp_path):
    app.go("Plan")
    app.dock.get_by_label("Variant name").fill("<b>first")
    app.button("Keep as a variant").click()
    plan = app.plan()
    plan["targets"][HOSTILE] = plan["targets"]["cpu_float"]
    plan["rules"].append({"target": HOSTILE, "nodes": ["linear_6"]})
    type_plan(app, plan)
    app.button("Compare").click()
    comparison = app.dock.locator("#comparison")
    expect(comparison).to_contain_text("moved", timeout=PATIENCE_MS)
    expect(comparison).to_contain_text("1 op moved")
    expect(comparison).to_contain_text("This plan → <b>first")
    app.press("e")
    assert app.marked("found") == {"linear_6"}
    assert app.runs_on("linear_6") == HOSTILE
    assert app.dock.locator("img").count() == 0

    script = app.download(app.dock.locator("button", has_text="Script"))
    assert zipfile.ZipFile(script).namelist() == ["build.py", "build.regions.zip"]
    report = tmp_path / "report.html"
    shutil.copy(app.download(app.dock.locator("button", has_text="HTML report")), report)
    assert str(resource("")) not in report.read_text()
    offline = App(chromium, report.as_uri())
    offline.button("Expand all").click()
    offline.page.mouse.click(*offline.at("linear_6"))
    expect(offline.dock).to_contain_text("</script><img src=x")
    offline.button("Summary").click()
    expect(offline.dock.locator(".chart svg").first).to_be_visible()
    assert offline.page.locator("img").count() == 0
    assert offline.take_problems() == []
    offline.page.close()


def test_the_app_the_command_and_python_give_the_same_bytes(app, tmp_path, monkeypatch):
    """The app's cache is warm, the command's is cold, and Python finds the command's."""
    downloaded = app.download(app.button("Download .pte")).read_bytes()
    monkeypatch.setenv("HETQ_CACHE_DIR", str(tmp_path / "cache"))
    plan, output = str(app.export("Plan")), tmp_path / "out.pte"
    CliRunner().invoke(commands.app, ["build", "demo:digits", "--plan", plan, "-o", str(output)])
    assert output.read_bytes() == downloaded
    with hetq.open("demo:digits", plan=plan) as project:
        assert project.verify().pte == downloaded


class Branching(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.add_module(HOSTILE, torch.nn.Tanh())

    def forward(self, x):
        x = getattr(self, HOSTILE)(x)
        x = torch.cond(x.sum() > 0, lambda v: v * v + v, lambda v: v.sigmoid() - v, (x.relu(),))
        return torch.while_loop(lambda v: v.sum() < 100, lambda v: (v + v.abs(),), (x,))[0]


@pytest.fixture
def branching(tmp_path):
    torch.export.save(torch.export.export(Branching(), (torch.rand(2, 8),)), tmp_path / "m.pt2")
    targets = {"cpu": {"backend": "portable"}, "other": {"backend": "portable"}}
    (tmp_path / "plan.json").write_text(json.dumps({"targets": targets, "default": "cpu"}))
    return [*HETQ, "ui", "m.pt2", "--plan", "plan.json", "--no-browser", "--port"]


@pytest.mark.extras
def test_control_flow_is_placed_as_a_unit_and_the_edit_survives_a_kill(
    chromium, branching, tmp_path
):
    with Server(branching, tmp_path) as server:
        app = App(chromium, server.url)
        app.press("e")
        assert {"cond.true#1", "cond.false#1", "while_loop.body#1"} <= set(app.boxes())
        app.click("cond/true/mul")
        expect(app.dock).to_contain_text("aten.mul")
        assert app.dock.locator("[data-inputs] .mono").all_text_contents() == ["relu"]
        app.press("2")
        app.click("tanh")
        app.press("2")
        expect(app.dock).to_contain_text("</script><img src=x")
        plan = app.plan()
        assert [rule.get("nodes") or rule["modules"] for rule in plan["rules"]] == [
            ["cond"],
            [HOSTILE],
        ]
        assert app.runs_on("cond/false/sigmoid") == "other"
        expect(app.page.locator("[data-saved=true]")).to_be_visible()
        server.process.kill()
        server.process.wait()
        app.page.close()
    with Server(branching, tmp_path) as server:
        app = App(chromium, server.url)
        assert app.plan() == plan
        app.open(model=shutil.copy(tmp_path / "m.pt2", tmp_path / "n.pt2"))
        expect(app.page.locator("button.model")).to_have_text("n")
        assert "rules" not in app.plan()
        app.page.locator("button.model").click()
        app.dialog.locator(".recent button", has_text="2 edits").click()
        expect(app.page.locator("button.model")).to_have_text("m")
        app.target("other").wait_for()
        projects = tmp_path / "data" / "projects"
        shutil.rmtree(projects)
        projects.touch()
        app.press("Control+z")
        assert app.plan()["rules"] == plan["rules"][:1]
        expect(app.button("Not saved")).to_be_visible()
        projects.unlink()
        app.button("Not saved").click()
        expect(app.page.locator("[data-saved=true]")).to_be_visible()
        app.page.close()
