"""The Cost and Auto pages."""

import json
import re

import pytest
import torch
from playwright.sync_api import expect
from ui_driver import PATIENCE_MS

CPU = {
    "targets": {
        "int8": {"backend": "xnnpack", "speed": {"gmacs_per_s": 8}},
        "float": {"backend": "xnnpack", "quantization": "none"},
    },
    "default": "int8",
    "device": {"cpu": {"gmacs_per_s": 1}},
}


def use_plan(app, plan):
    app.go("Plan")
    app.page.get_by_label("The plan as text").fill(json.dumps(plan))
    app.button("Apply").click()
    app.confirmed()


def test_costs_name_their_sources_and_become_whole_with_the_users_figures(app):
    app.go("Cost")
    app.page.get_by_label("Or: times this host").fill("1,5")  # it must outlast the costs' arrival
    expect(app.dock).to_contain_text("estimated by Vela", timeout=PATIENCE_MS)
    expect(app.dock.locator("#cost")).to_contain_text("The cost of npu_b is unknown")
    expect(app.dock.locator("#timeline-host .barlayer .point").first).to_be_visible()
    app.settle()
    assert app.runs_on("layer_norm").endswith("µs")

    app.button("Save in the plan").click()
    expect(app.page.get_by_text("Use a point for decimals")).to_be_visible()
    app.page.get_by_label("Or: times this host").fill("10")
    app.page.get_by_label("share the CPU's memory").check()
    app.button("Save in the plan").click()
    app.target("npu_b").get_by_role("button").click()
    app.dialog.get_by_label("GMAC/s").fill("64")
    app.button("Save").click()
    expect(app.dock).to_contain_text("estimated as 10 times this host", timeout=PATIENCE_MS)
    expect(app.dock.locator("#cost .stat").last).not_to_contain_text("unknown", timeout=PATIENCE_MS)
    plan = app.plan()
    assert plan["device"] == {"cpu_times_host": 10, "transfers": {}}
    assert plan["targets"]["npu_b"]["speed"] == {"gmacs_per_s": 64}


def test_an_uploaded_etdump_is_laid_over_the_graph(app, tmp_path):
    from executorch.runtime import Runtime

    import executorch.kernels.quantized  # noqa: F401  # isort: skip

    use_plan(app, CPU)
    pte = app.download(app.button("Download .pte")).read_bytes()
    program = Runtime.get().load_program(pte, enable_etdump=True)
    program.load_method("forward").execute([torch.rand(1, 1, 8, 8)])
    program.write_etdump_result_to_file(str(tmp_path / "run.etdump"), str(tmp_path / "run.bin"))
    app.go("Cost")
    app.dock.locator("[data-upload=etdump]").set_input_files(tmp_path / "run.etdump")
    expect(app.page.get_by_label("ETDump", exact=True)).to_have_value(re.compile(r"/run\.etdump"))
    app.button("Lay it over the graph").click()
    expect(app.dock).to_contain_text("measured on the device", timeout=PATIENCE_MS)
    expect(app.page.get_by_label("Colour by")).to_have_value("device_time")
    app.page.get_by_label("CPU, GMAC/s").fill("2")
    app.button("Save in the plan").click()
    app.verified()
    expect(app.dock).to_contain_text("measured on the device", timeout=PATIENCE_MS)


@pytest.mark.extras
def test_a_search_can_be_cancelled_and_its_plans_applied_and_undone(app):
    use_plan(app, CPU | {"rules": [{"target": "float", "modules": ["stem"]}]})
    before = app.plan()
    app.go("Auto")
    app.page.get_by_label("Least SQNR").fill("44")
    app.button("Search").click()
    app.button("Cancel").click()
    app.button("Search").click()
    expect(app.dock.locator("#proposal")).to_contain_text("was found", timeout=PATIENCE_MS)
    assert app.plan() == before

    app.button("Apply").click()
    expect(app.dock.locator("#proposal")).to_contain_text("in use")
    found = app.plan()
    assert found["rules"][0]["auto"] and found["rules"][-1] == before["rules"][0]
    assert found["require"] == {"min_sqnr_db": 44}

    # The cheapest of all misses the floor, and is drawn apart from the others.
    point = app.dock.locator("#candidates .scatterlayer .point").first
    point.scroll_into_view_if_needed()
    point.click(force=True)
    expect(app.button("Apply")).to_be_visible()
    assert app.plan()["rules"] != found["rules"]
    app.press("Control+z", "Control+z")
    assert app.plan() == before

    cell = app.dock.locator("#sensitivity .heatmap-label text").last
    cell.scroll_into_view_if_needed()
    cell.click(force=True)
    app.settle()
    assert app.marked() == {"linear_6"}


@pytest.mark.extras
def test_fallbacks_come_first_with_their_times_and_a_recovery_is_one_click(app):
    target = {"backend": "xnnpack", "quantization": "int4-grouped"}
    use_plan(
        app, {"targets": {"w4": target | {"options": {"rounding": "nearest"}}}, "default": "w4"}
    )
    app.go("Debug")
    expect(app.dock.locator("#fallbacks")).to_contain_text("measured on", timeout=PATIENCE_MS)
    app.dock.locator("#fallbacks tr", has_text="layer_norm").click()
    app.settle()
    assert "layer_norm" in app.marked()

    app.go("Accuracy")
    app.button("Measure their gains").click(timeout=PATIENCE_MS)
    app.button("Turn on").click(timeout=PATIENCE_MS)
    app.confirmed()
    assert app.plan()["targets"]["w4"]["options"] == {"rounding": "compensated"}
