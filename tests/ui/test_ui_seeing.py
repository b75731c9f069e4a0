"""The app on a program that hetq did not build."""

import json
import sys
from pathlib import Path

import pytest
import torch
from executorch.exir import to_edge
from executorch.runtime import Runtime
from playwright.sync_api import expect
from ui_driver import HETQ, PATIENCE_MS, App, Server

SCRIPTS = Path(__file__).parents[1] / "watching" / "scripts"


def test_a_pte_opens_read_only_with_its_methods_and_an_etdump(app, tmp_path):
    x = (torch.ones(64),)
    methods = {"forward": torch.nn.Tanh(), "<b>other": torch.nn.Sigmoid()}
    exported = {name: torch.export.export(module, x) for name, module in methods.items()}
    (pte := tmp_path / "two.pte").write_bytes(to_edge(exported).to_executorch().buffer)
    (tmp_path / "cut.pte").write_bytes(pte.read_bytes()[:300])
    program = Runtime.get().load_program(pte, enable_etdump=True)
    program.load_method("forward").execute(x)
    program.write_etdump_result_to_file(str(tmp_path / "run.etdump"), str(tmp_path / "run.bin"))

    app.open(model=tmp_path / "cut.pte")
    expect(app.dialog.get_by_role("alert")).to_contain_text("cut short")
    app.dialog.locator("[name=model]").fill(str(pte))
    app.dialog.get_by_role("button", name="Open", exact=True).click()
    expect(app.dock.locator("#seen h2")).to_have_text("two.pte")
    assert app.titled("tanh") == ["tanh_0"]
    app.click("tanh_0")
    for key in ("1", "Control+z"):
        app.press(key)
        expect(app.page.locator(".toasts")).to_contain_text("read-only")
    assert app.fetch("pte").status == 409
    assert app.fetch("report.json").json()["pte_bytes"] == pte.stat().st_size

    app.go("Cost")
    app.dock.get_by_label("ETDump").fill(str(tmp_path / "run.etdump"))
    app.button("Lay it over the graph").click()
    expect(app.dock.locator("#cost")).to_contain_text("measured in the ETDump", timeout=PATIENCE_MS)
    app.settle()
    assert app.runs_on("tanh_0").endswith("s")
    app.page.get_by_label("Method").select_option("<b>other")
    expect(app.dock.locator("#cost")).to_contain_text("Give an ETDump")
    assert app.titled("sigmoid") and not app.titled("tanh")


@pytest.mark.extras
def test_a_watched_script_opens_and_goes_on_as_a_project(chromium, tmp_path):
    # The server's port comes last, and `watch` takes its own options before the script.
    last_first = "import os, sys; a = sys.argv; os.execv(a[1], [*a[1:-2], a[-1], a[-2]])"
    words = [*HETQ, "watch", "--no-browser", "--port", str(SCRIPTS / "plain.py")]
    with Server([sys.executable, "-c", last_first, *words], tmp_path) as server:
        app = App(chromium, server.url)
        app.confirmed()
        expect(app.page.locator("[data-stage=XnnpackPartitioner]")).to_contain_text("takes 4 ops")
        app.dock.get_by_text("XNNPACK has no cumsum operator").click()
        app.settle()
        assert app.marked() == {"cumsum"}
        for stage, title in (("convert_pt2e", "dq"), ("to_executorch", "convolution")):
            app.page.locator(f"[data-stage={stage}]").click()
            app.press("e")
            assert app.titled(title)

        app.press("Escape")
        app.button("Continue in hetq").dblclick()
        size = app.dock.locator("#against tr", has_text=".pte bytes")
        theirs = f"{(tmp_path / 'model.pte').stat().st_size:,}"
        expect(size).to_contain_text(theirs, timeout=PATIENCE_MS)
        before = size.inner_text()
        plan = app.plan()
        app.use_plan(plan | {"targets": plan["targets"] | {"plain": {"backend": "portable"}}})
        app.press("e")
        app.drag("linear", "plain")
        app.press("Escape")
        app.verified()
        expect(app.dock.locator("#against")).to_contain_text("1 op on another", timeout=PATIENCE_MS)
        assert size.inner_text() != before and theirs in size.inner_text()
        app.button("Show its run").click()
        expect(app.dock.locator("#seen h2")).to_have_text("plain.py")
        assert json.loads(app.fetch("report.json").body())["exit_status"] == 0
        assert app.take_problems() == []
