"""The time between the first picture of a `.pt2` and the moment that its project takes over."""

import json
import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect
from ui_driver import HETQ, Server

from hetq.resources import resource

DEMO = resource("assets/demo/digits")
PLAN = {
    "targets": {
        "first": {"backend": "xnnpack", "quantization": "none"},
        "second": {"backend": "xnnpack"},
    },
    "default": "first",
}


@pytest.fixture
def model(tmp_path):
    return shutil.copy(DEMO / "model.pt2", tmp_path / "sketched.pt2")


@contextmanager
def loading(app, model, plan=PLAN):
    """Opens a model whose plan comes through a pipe, so that it loads only after the block."""
    pipe, file = model.with_name("plan.json"), model.with_name("whole.json")
    os.mkfifo(pipe)
    file.write_text(json.dumps(plan))
    app.open(model=model, plan=pipe)
    with pipe.open("w") as stream:
        file.replace(pipe)
        try:
            expect(app.page.locator(".status")).to_have_text("Loading")
            expect(app.canvas()).to_have_attribute("data-hetq-state", "drawn")
            yield
        finally:
            stream.write(json.dumps(plan))


def test_the_picture_stays_as_the_project_takes_over(app, model):
    with loading(app, model):
        expect(app.button("sketched")).to_be_visible()
        app.press("e")
        app.click("conv2d")
        expect(app.dock).to_contain_text("aten.conv2d")
        app.press("g", "=")
        app.page.get_by_label("Colour by").select_option("macs")
        app.settle()
        app.page.wait_for_timeout(500)  # the camera glides
        before = app.table("frames"), app.marked(), app.camera(), app.canvas().bounding_box()
    app.confirmed()
    assert (app.table("frames"), app.marked(), app.camera(), app.canvas().bounding_box()) == before
    expect(app.page.get_by_label("Colour by")).to_have_value("macs")


def test_edits_are_made_in_order_on_what_was_selected_then(app, model):
    with loading(app, model):
        app.press("e")
        app.click("conv2d")
        app.page.keyboard.press("2")
        app.page.mouse.click(*app.at("conv2d_1"))
        for key in ("2", "Control+z", "?"):
            app.page.keyboard.press(key)
        app.dialog.wait_for()
        expect(app.page.locator("#hetq")).to_have_attribute("aria-busy", "true")
        app.page.reload()
    app.target("second").wait_for()
    app.confirmed()
    app.press("e")
    assert (app.runs_on("conv2d"), app.runs_on("conv2d_1")) == ("second", "first")
    expect(app.button("Redo")).to_be_enabled()


def test_every_page_and_menu_answers_meanwhile(app, model):
    with loading(app, model):
        app.press("e")
        app.click("conv2d", button="right")
        expect(app.page.get_by_role("menu")).to_contain_text("Upstream")
        app.press("Escape", "s", "s", "?", "Escape", "o", "Escape", "u")
        for page in ("Summary", "Boundaries", "Debug", "Accuracy", "Plan"):
            app.go(page)
            expect(app.dock).to_contain_text("once the model has loaded")
            expect(app.page.locator(".toasts .error")).to_have_count(0)
    expect(app.dock).to_contain_text("second")


def test_a_failure_brings_back_the_open_project(app, model):
    plan = app.plan()
    with loading(app, model, PLAN | {"rules": [{"target": "first", "nodes": ["absent"]}]}):
        app.press("Control+a")
        app.page.keyboard.press("1")
        expect(app.page.locator(".toasts")).to_contain_text("as soon as")
    expect(app.dialog).to_contain_text("absent")
    expect(app.dialog.locator("[name=model]")).to_have_value(str(model))
    expect(app.button("digits")).to_be_visible()
    app.confirmed()
    assert app.plan() == plan


def test_a_failure_at_the_start_takes_the_sketch_away(chromium, model, tmp_path):
    command = [*HETQ, "ui", model, "--data", "absent.npz", "--no-browser", "--port"]
    with Server(command, tmp_path) as server, chromium.new_page() as page:
        page.goto(server.url)
        expect(page.locator(".curtain")).to_contain_text("There is no file absent.npz")
        page.get_by_role("button", name="Open a model", exact=True).click()
        expect(page.locator("[name=data]")).to_have_value("absent.npz")
        assert page.request.get(f"{server.url}/_stcore/health").ok
    assert len(server.log.read_text().splitlines()) == 1, "it prints only its address"
