"""The Debug and Accuracy pages."""

import re
import zipfile

import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from ui_driver import PATIENCE_MS

from hetq.resources import resource


def test_a_finding_zooms_to_its_op_and_its_fix_can_be_undone(app):
    app.click("batch_norm")
    app.press("4", "Escape", "c")
    app.confirmed()
    app.go("Debug")
    plan = app.plan()
    finding = app.dock.locator(".finding:has(.fix)", has_text="batch_norm")
    finding.first.locator("p").click()
    app.settle()
    assert "batch_norm" in app.marked()
    rect, canvas = app.rect("batch_norm"), app.canvas().bounding_box()
    assert 0 < rect["x"] - canvas["x"] < canvas["width"]
    assert 0 < rect["y"] - canvas["y"] < canvas["height"]

    fix = finding.locator(".fix").first
    label = fix.inner_text()
    fix.click()
    expect(app.dock.locator(".effect")).to_contain_text(label)
    expect(app.dock.locator(".effect")).to_contain_text("→", timeout=PATIENCE_MS)
    assert app.plan() != plan
    app.button("Undo this").click()
    app.settle()
    assert app.plan() == plan


def test_a_backend_that_raises_is_traced_to_the_op_and_gives_a_reproducer(app):
    app.button("Add a target").click()
    app.dialog.get_by_label("Backend").select_option("brittle")
    app.settle()
    app.dialog.get_by_label("Quantization").select_option("none")
    app.button("Save").click()
    app.settle()
    app.click("softmax")
    app.press("5")
    app.confirmed()
    app.go("Debug")
    finding = app.dock.locator(".finding", has_text="<b>softmax</b> broke the compiler")
    archive = app.download(finding.get_by_role("button", name="Reproducer"))
    assert any(name.endswith(".py") for name in zipfile.ZipFile(archive).namelist())
    order = ["error", "warning", "info"]
    classes = app.dock.locator(".finding").evaluate_all("all => all.map((e) => e.classList[1])")
    assert classes == sorted(classes, key=order.index)


def test_accuracy_on_evaluation_data(app, tmp_path):
    held_out = np.load(resource("assets/demo/digits/held_out.npz"))
    np.savez(tmp_path / "few.npz", **{name: values[:6] for name, values in held_out.items()})
    app.open(eval_data=tmp_path / "few.npz")
    app.go("Accuracy")
    expect(app.dock).to_contain_text("6 samples held out from calibration", timeout=PATIENCE_MS)
    expect(app.dock).to_contain_text("top-1 agreement")
    expect(app.dock.locator(".js-plotly-plot")).to_have_count(3, timeout=PATIENCE_MS)
    assert app.table("paint")["relu"]["note"].endswith(" dB")
    app.click("relu")
    expect(app.dock).to_contain_text("Values of relu")


@pytest.mark.extras
def test_a_reference_models_other_samples_run_after_the_first_answer(tiny, tmp_path):
    class Wide(torch.nn.Module):
        """Over a billion products, so the first answer is of three samples."""

        def __init__(self):
            super().__init__()
            self.second = torch.nn.Conv2d(64, 64, 3, padding=1)

        def forward(self, x):
            return self.second(x)

    example = (torch.randn(1, 64, 176, 176),)
    torch.export.save(torch.export.export(Wide().eval(), example), model := tmp_path / "wide.pt2")
    np.savez(data := tmp_path / "wide.npz", x=torch.randn(6, 64, 176, 176).numpy())
    tiny.opened(lambda: tiny.open(model=model, data=data, plan=tmp_path / "plan.json"))
    tiny.go("Accuracy")
    tiny.verified()
    expect(tiny.page.locator("#so-far")).to_have_text(re.compile("on [345] of 6"))
    expect(tiny.dock).to_contain_text("These figures are partial")
    expect(tiny.dock).to_contain_text("on 6 samples", timeout=PATIENCE_MS)
    expect(tiny.page.locator("#so-far")).to_have_count(0)
