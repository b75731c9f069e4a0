"""Each way to select, with a real mouse and keyboard."""

import pytest
from playwright.sync_api import expect

STEM = {"conv2d", "batch_norm", "relu"}


def test_click_selects_one_op_and_shift_click_adds_or_removes(app):
    app.click("conv2d")
    app.click("relu", shift=True)
    assert app.marked() == {"conv2d", "relu"}
    app.click("conv2d", shift=True)
    assert app.marked() == {"relu"}
    app.click("batch_norm")
    assert app.marked() == {"batch_norm"}


def test_box(app):
    group, first, last = app.rect("stem#1"), app.rect("conv2d"), app.rect("batch_norm")
    app.trace((group["x"] - 4, first["y"]), (last["x"] + last["width"], last["y"] + last["height"]))
    assert app.marked() == {"conv2d", "batch_norm"}


def test_lasso_leaves_out_what_it_goes_around(app):
    top, middle, bottom = (app.rect(id) for id in ("conv2d", "batch_norm", "relu"))
    left, right = app.rect("stem#1")["x"] - 4, top["x"] + top["width"]
    notch = [(right, middle["y"]), (left + 6, middle["y"]), (left + 6, bottom["y"])]
    floor = bottom["y"] + bottom["height"]
    app.press("l")
    app.trace(
        (left, top["y"]),
        (right, top["y"]),
        *notch,
        (right, bottom["y"]),
        (right, floor),
        (left, floor),
    )
    assert app.marked() == {"conv2d", "relu"}


def test_a_groups_title_selects_the_group(app):
    app.click("stem#1")
    assert app.marked() == STEM
    expect(app.dock).to_contain_text("3 ops selected")


@pytest.mark.parametrize(
    ("start", "key", "grown"),
    [
        (["conv2d", "relu"], "b", STEM),
        (["batch_norm"], "g", STEM),
        (["batch_norm"], "u", {"image", "conv2d", "batch_norm"}),
        (["mean"], "d", {"mean", "linear_6", "output"}),
        (["matmul"], "t", {"matmul", "matmul_1"}),
        (["add"], "r", {"add", "add_1"}),
    ],
    ids=["between", "group", "upstream", "downstream", "same op", "same place"],
)
def test_growing_the_selection(app, start, key, grown):
    for id in start:
        app.click(id, shift=True)
    app.press(key)
    assert app.marked() == grown


def test_search_by_name_op_module_and_regex(app):
    search = app.page.get_by_label("Search")
    app.press("/")
    expect(search).to_be_focused()
    for query, found in [
        ("name:layer_norm", {"layer_norm"}),
        ("op:matmul", {"matmul", "matmul_1"}),
        ("module:stem", STEM),
        ("/^add(_1)?$/", {"add", "add_1"}),
    ]:
        search.fill(query)
        app.settle()
        assert app.marked("found") == found
    app.press("Enter")
    assert app.marked() == {"add", "add_1"}
    search.fill("/(/")
    expect(app.page.get_by_text("bad regex")).to_be_visible()


def test_select_all_escape_and_the_legend(app):
    app.press("Control+a")
    expect(app.dock).to_contain_text("54 ops selected")
    app.press("Escape")
    assert app.marked() == set()
    app.page.locator(".legend button", has_text="npu_a").click()
    expect(app.dock).to_contain_text("17 ops selected")
