import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect
from ui_driver import HETQ, App, Server

EXAMPLES = Path(__file__).parents[2] / "examples"


def add_target(app, backend, abilities):
    app.button("Add a target").click()
    app.dialog.get_by_label("Backend").select_option(backend)
    app.dialog.locator(f"#settings-{backend}").wait_for()
    expect(app.dialog).to_contain_text(abilities)
    app.dialog.get_by_label("Name", exact=True).fill("mine")
    app.button("Save").click()
    return app.target("mine")


def test_a_described_npu_is_marked_as_not_deployable(app):
    card = add_target(app, "described", "quantize yes, compile no, run no")
    expect(card).to_contain_text("not deployable")


@pytest.mark.extras
def test_an_installed_package_appears_in_the_tray(chromium, tmp_path, monkeypatch):
    install = ["uv", "pip", "install", "-q", "--no-deps", "--python", sys.executable]
    subprocess.run([*install, "--target", tmp_path / "site", EXAMPLES], check=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    with Server([*HETQ, "ui", "--no-browser", "--port"], tmp_path) as server:
        app = App(chromium, server.url)
        app.confirmed()
        expect(add_target(app, "npu-b", "quantize yes, compile yes")).to_contain_text("npu-b")
        app.page.close()
