"""A hurried user's slips lose nothing, and each control does what it says."""

import json
import shutil
from itertools import pairwise

import pytest
import torch
from playwright.sync_api import expect
from tiny import PLAN, Block, save_data, save_model
from ui_driver import PATIENCE_MS, App


def upload(app, path):
    app.press("o")
    app.dialog.locator("[data-upload=model]").set_input_files(path)
    app.page.wait_for_function("document.querySelector('[name=model]').value.includes('uploads')")
    app.opened(app.dialog.get_by_role("button", name="Open", exact=True).click)


def test_new_data_with_a_broken_plan_changes_nothing_and_alone_is_undone(tiny, tmp_path):
    (tmp_path / "bad.json").write_text("{")
    tiny.open(data=save_data(tmp_path / "other.npz", 3), plan=tmp_path / "bad.json")
    expect(tiny.dialog.get_by_role("alert")).to_contain_text("not valid JSON")
    tiny.press("Escape")
    expect(tiny.dock).to_contain_text("data.npz")
    expect(tiny.button("Undo")).to_be_disabled()

    tiny.click("first#1")
    tiny.press("3", "3", "Escape")
    placed = tiny.plan()
    tiny.open(data="example")
    expect(tiny.dock).to_contain_text("the example inputs")
    tiny.go("Debug")
    tiny.button("Undo this").click()
    tiny.go("Explorer")
    expect(tiny.dock).to_contain_text("data.npz")
    assert tiny.plan() == placed
    tiny.press("Control+z")
    expect(tiny.button("Undo")).to_be_disabled()


def test_without_data_the_download_asks_for_some_or_for_the_example(tiny):
    tiny.open(data="")
    tiny.button("Download .pte").click()
    expect(tiny.dialog).to_contain_text("No calibration data", timeout=PATIENCE_MS)
    assert [tiny.fetch(kind).status for kind in ("pte", "script.zip")] == [409, 409]
    assert tiny.download(tiny.button("Use the example inputs")).read_bytes()[4:6] == b"ET"
    expect(tiny.dock).to_contain_text("the example inputs")


def test_two_uploads_of_one_name_each_keep_their_project(tiny, tmp_path):
    (tmp_path / "other").mkdir()
    upload(tiny, tmp_path / "tiny.pt2")
    tiny.press("e")
    tiny.click("first#1")
    tiny.press("4")
    plan = tiny.plan()
    upload(tiny, save_model(tmp_path / "other" / "tiny.pt2", Block))
    assert "rules" not in tiny.plan()
    upload(tiny, tmp_path / "tiny.pt2")
    assert tiny.plan() == plan
    tiny.press("Control+z")
    assert "rules" not in tiny.plan()


def test_an_overwritten_model_is_read_again_and_another_gets_none_of_its_files(tiny, tmp_path):
    tiny.use_plan({"targets": {"cpu": {"backend": "portable"}}, "default": "cpu"})
    before = tiny.fetch("pte").body()
    save_model(tmp_path / "tiny.pt2", seed=1)
    tiny.opened(tiny.open)
    weight = torch.export.load(tmp_path / "tiny.pt2").state_dict["first.conv.weight"]
    weight = weight.detach().numpy().tobytes()
    assert (weight in before, weight in tiny.fetch("pte").body()) == (False, True)

    tiny.opened(lambda: tiny.open(model=shutil.copy(tmp_path / "tiny.pt2", tmp_path / "new.pt2")))
    expect(tiny.dock).to_contain_text("Add data")
    tiny.go("Plan")
    expect(tiny.dock.get_by_label("Plan file")).to_have_value("")


def test_typed_text_outlasts_a_page_and_a_reload_and_is_what_gets_written(tiny, tmp_path):
    tiny.click("first#1")
    tiny.press("s")
    tiny.go("Cost")
    tiny.page.get_by_label("Transfers, GB/s").fill("2.5")
    tiny.go("Plan")
    typed = json.dumps(PLAN | {"handoff": "float"})
    tiny.dock.get_by_label("The plan as text").fill(typed)
    tiny.go("Cost")
    tiny.page.reload()
    expect(tiny.page.get_by_label("Transfers, GB/s")).to_have_value("2.5")
    expect(tiny.canvas(1)).to_be_visible()
    assert "conv2d" in tiny.marked()

    tiny.go("Plan")
    expect(tiny.dock.get_by_label("The plan as text")).to_have_value(typed)
    tiny.dock.get_by_label("Plan file").fill(str(tmp_path / "data.npz"))
    tiny.button("Write the file").click()
    expect(tiny.page.locator(".toasts")).to_contain_text("also an input")
    assert "handoff" not in tiny.plan()
    tiny.dock.get_by_label("Plan file").fill(str(tmp_path / "second.json"))
    tiny.button("Write the file").click()
    tiny.settle()
    assert json.loads((tmp_path / "second.json").read_text())["handoff"] == "float"
    tiny.dock.get_by_label("The plan as text").fill(json.dumps(PLAN | {"default": "float"}))
    tiny.dock.get_by_label("Variant name").fill("typed")
    tiny.button("Keep as a variant").click()
    expect(tiny.dock.locator(".variant")).to_contain_text("in use")
    assert tiny.plan()["default"] == "float"

    tiny.go("Cost")
    for free, transfers in ((False, {"gb_per_s": 2.5}), (True, {})):
        tiny.page.get_by_label("transfers are free").set_checked(free)
        tiny.button("Save in the plan").click()
        tiny.settle()
        assert tiny.plan()["device"] == {"transfers": transfers}


def test_a_targets_form_keeps_its_fields_its_focus_and_its_labels(tiny, chromium):
    colour = tiny.target("float").get_attribute("style")
    tiny.button("Configure npu").click()
    tiny.dialog.get_by_label("Quantization").select_option("a16w8")
    tiny.dialog.get_by_label("GB/s").fill("3")
    for backend in ("xnnpack", "tosa"):
        tiny.dialog.get_by_label("Backend").select_option(backend)
        tiny.dialog.locator(f"#settings-{backend}").wait_for()
    expect(tiny.dialog.get_by_label("Quantization")).to_have_value("a16w8")
    for _ in range(16):
        tiny.page.keyboard.press("Tab")
        assert tiny.dialog.evaluate("(dialog) => dialog.contains(document.activeElement)")
    tiny.button("Save").click()
    expect(tiny.dialog.get_by_role("alert")).to_have_text("GMAC/s: it must be filled in too.")

    other = App(chromium, tiny.url)
    other.button("Configure npu").click()
    other.button("Remove").click()
    other.settle()
    other.page.close()
    tiny.dialog.get_by_label("GMAC/s").fill("8")
    tiny.button("Save").click()
    expect(tiny.dialog.get_by_role("alert")).to_contain_text("npu was removed")
    assert list(tiny.plan()["targets"]) == ["cpu", "float"]
    assert tiny.target("float").get_attribute("style") == colour


def test_auto_shows_the_plans_limits_and_owns_up_to_a_search_that_tried_nothing(tiny):
    tiny.use_plan(PLAN | {"require": {"max_pte_bytes": 12345678, "min_sqnr_db": 10}})
    tiny.go("Auto")
    expect(tiny.page.get_by_label("Size, bytes")).to_have_value("12345678")
    tiny.page.get_by_label("Time allowed").fill("0.000001")
    tiny.button("Search").click()
    expect(tiny.dock.locator("#proposal h3")).to_contain_text("Time ran out", timeout=PATIENCE_MS)
    tiny.page.get_by_label("Time allowed").fill("")
    tiny.button("Search").click()
    tiny.button("Cancel").click()
    expect(tiny.dock).to_contain_text("Cancelled")
    assert tiny.dock.locator("#proposal").count() == 0


def test_a_grouped_finding_opens_to_all_its_ops_and_rows_take_focus(tiny):
    tiny.use_plan(PLAN | {"rules": [{"target": "npu", "ops": ["relu", "add", "layer_norm"]}]})
    tiny.go("Debug")
    tiny.confirmed()
    finding = tiny.dock.locator(".finding", has_text="tiny region")
    finding.locator("summary").click()
    expect(finding.get_by_role("button", name="layer_norm", exact=True)).to_be_visible()
    assert len(set(finding.locator(".place small").all_text_contents())) > 1
    tiny.go("Summary")
    tiny.dock.locator("tbody tr").first.press("Enter")
    tiny.settle()
    assert tiny.marked() == {"relu"}, "the first row, of the ops that the finding selected"


@pytest.mark.parametrize("width", [1024, 1366])
def test_the_header_and_a_long_dialog_fit_a_laptop(app, width):
    app.page.set_viewport_size({"width": width, "height": 768})
    try:
        app.verified()
        parts = app.page.locator("header > *:not(.status), .status > *:visible").all()
        rects = [part.bounding_box() for part in parts]
        assert max(rect["x"] + rect["width"] for rect in rects) <= width
        rows = [
            sorted((r["x"], r["x"] + r["width"]) for r in rects if (r["y"] < 40) == top)
            for top in (True, False)
        ]
        assert all(a[1] <= b[0] for row in rows for a, b in pairwise(row))
        assert app.page.locator("#sqnr").evaluate("(e) => e.scrollWidth <= e.clientWidth")
        app.button("Configure npu_a").click()
        app.dialog.get_by_label("Name").fill("cpu")
        app.page.keyboard.press("Enter")
        expect(app.dialog.get_by_role("alert")).to_be_in_viewport(ratio=1)
        expect(app.button("Save")).to_be_in_viewport(ratio=1)
    finally:
        app.page.set_viewport_size({"width": 1600, "height": 1000})
