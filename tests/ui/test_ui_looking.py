"""Moving about, the three views, the overlays, the inspector and the summary."""

import json
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect


def test_a_group_opens_and_closes_in_place(app):
    app.press("c")
    assert "conv2d" not in app.boxes()
    before = app.rect("stem#1")
    app.page.mouse.click(before["x"] + 10, before["y"] + 10)
    app.settle()
    after = app.rect("stem#1")
    assert "conv2d" in app.boxes()
    assert (round(after["x"] - before["x"]), round(after["y"] - before["y"])) == (0, 0)
    app.page.mouse.dblclick(*app.at("stem#1"))
    app.settle()
    assert "conv2d" not in app.boxes()


def test_a_closed_group_shows_its_mix_and_its_moved_ops(app):
    app.confirmed()
    app.press("c")
    paint = app.table("paint")["encoder#1"]
    assert len(paint["mix"]) == 2
    assert paint["moved"] >= 1


def test_pan_zoom_minimap_and_fit(app):
    fitted = app.camera()
    app.page.mouse.move(600, 400)
    app.page.mouse.wheel(0, 120)
    app.settle()
    assert app.camera()["y"] < fitted["y"]

    start = app.camera()
    app.page.keyboard.down("Space")
    app.trace((600, 400), (650, 400))
    app.page.keyboard.up("Space")
    assert round(app.camera()["x"] - start["x"]) == 50

    app.page.keyboard.down("Control")
    app.page.mouse.wheel(0, -120)
    app.page.keyboard.up("Control")
    app.press("=", "=")
    assert app.camera()["zoom"] > 1.9 * fitted["zoom"]

    start = app.camera()
    app.page.locator(".minimap").first.click(position={"x": 140, "y": 52})
    assert app.camera()["x"] < start["x"]
    app.press("f")
    assert app.camera() == fitted


def test_selection_follows_across_views_side_by_side(app):
    app.confirmed()
    app.press("s")
    expect(app.canvas(1)).to_have_attribute("data-hetq-state", "confirmed")
    app.press("0")
    app.click("conv2d")
    boxes = app.boxes(1)
    (twin,) = app.marked(pane=1)
    assert boxes[twin]["title"] == "conv2d"
    assert {box["title"] for box in boxes.values() if box["kind"] == "boundary"} == {"q", "dq"}
    assert any(box.get("badge", "").startswith("int8 · s ") for box in boxes.values())


def test_a_delegate_opens_to_show_its_ops(app):
    app.confirmed()
    app.button("Edge").click()
    app.page.wait_for_function(
        "document.querySelector('canvas').viewport.locate('delegate 1#1') !== null"
    )
    app.press("c")
    outside = {box["title"] for box in app.boxes().values()}
    assert "native_layer_norm" in outside and "convolution" not in outside
    app.click("delegate 1#1")
    expect(app.dock).to_contain_text("ops selected")
    app.press("e")
    assert "convolution" in {box["title"] for box in app.boxes().values()}


def test_each_overlay_colours_the_graph_and_has_a_legend(app):
    app.confirmed()
    expected = {
        "requested": ("layer_norm", "cpu"),
        "actual": ("layer_norm", "portable"),
        "delegate": ("conv2d", "#1 npu_a"),
        "dtype": ("relu", "int8"),
        "macs": ("conv2d", "9.22 k"),
        "weights": ("conv2d", "576 B"),
    }
    for overlay, (op, note) in expected.items():
        app.page.get_by_label("Colour by").select_option(overlay)
        app.settle()
        paint = app.table("paint")[op]
        assert paint["note"] == note
        assert app.page.locator(f".legend .dot[style*='{paint['colour']}']").count() > 0
    app.page.get_by_label("Colour by").select_option("kind")
    expect(app.page.locator(".legend")).to_contain_text("convolution")


def test_the_inspector_gives_qparams_charts_and_reasons(app):
    app.confirmed()
    app.click("conv2d_5")
    for words in ("aten.conv2d.default", "reduce.conv", "stride", "zero point", "32 scales"):
        expect(app.dock).to_contain_text(words)
    expect(app.dock.locator(".crossing .chip")).to_have_text(["npu_a", "npu_b"])
    expect(app.dock.locator(".js-plotly-plot").first).to_be_visible()
    assert app.table("paint")["conv2d_5"]["boundaries"]

    app.click("relu_5")
    histogram = app.dock.locator("section", has_text="clip range").locator(".js-plotly-plot")
    expect(histogram.locator(".shapelayer path")).to_have_count(2)
    app.click("layer_norm")
    expect(app.dock.get_by_role("note")).to_contain_text("XNNPACK")


@pytest.mark.extras
def test_the_inspector_gives_the_blocks_of_a_layer_that_is_quantized_already(app, tmp_path):
    import torch
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

    net = torch.nn.Linear(64, 8).eval()
    quantize_(net, Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)))
    torch.export.save(torch.export.export(net, (torch.randn(1, 64),)), tmp_path / "blocks.pt2")
    app.opened(lambda: app.open(model=tmp_path / "blocks.pt2", data="", plan="", eval_data=""))
    app.verified()
    app.click("linear")
    expect(app.dock).to_contain_text("4 bits · 16 scales in blocks of 1×32")


def test_the_summary_and_its_table_are_linked_to_the_canvas(app):
    app.go("Summary")
    expect(app.dock.locator(".js-plotly-plot")).to_have_count(3)
    app.dock.get_by_role("button", name="MACs").click()
    app.settle()
    row = app.dock.locator("tbody tr").first
    expect(row).to_contain_text("147 k")
    row.click()
    app.settle()
    assert app.marked() == {row.locator("td").nth(1).inner_text()}
    expect(row).to_contain_class("on")


def test_exports(app):
    texts = {node.text for node in ElementTree.parse(app.export("SVG")).iter()}
    assert {"conv2d", "npu_a", "1×16×8×8 f32"} <= texts
    assert app.export("PNG").read_bytes().startswith(b"\x89PNG")
    assert json.loads(app.export("Plan").read_text())["default"] == "cpu"
    assert len(json.loads(app.export("Report").read_text())["nodes"]) == 54


def test_the_sheet_of_keys_and_the_dark_theme(app):
    app.press("?")
    expect(app.dialog).to_contain_text("Same place in repeats")
    app.press("Escape")
    light = app.pixel("conv2d")
    app.button("Light or dark").click()
    app.press("Escape")
    assert sum(app.pixel("conv2d")) < sum(light) - 300
    app.button("Light or dark").click()
