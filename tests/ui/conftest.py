"""One server and one Chromium for all browser tests."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright
from tiny import save_all
from ui_driver import HETQ, PLUGIN, THREE_WAY, App, Server


@pytest.fixture(scope="session")
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        if os.environ.get("CI") == "true":
            pytest.fail("CI needs Chromium on PATH")
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--no-proxy-server"])


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    command = [*HETQ, "ui", "--plan", THREE_WAY, "--backend-file", PLUGIN, "--no-browser", "--port"]
    with Server(command, tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture(scope="session")
def shared_app(chromium, server):
    app = App(chromium, server.url)
    app.confirmed()
    return app


@pytest.fixture
def app(shared_app):
    """The demo on its three-way plan, with all groups open and nothing selected."""
    shared_app.reset()
    yield shared_app
    assert shared_app.take_problems() == []


@pytest.fixture
def tiny(shared_app, tmp_path):
    """A new project of the tiny model, whose files are in `tmp_path`."""
    shared_app.press("Escape")
    shared_app.go("Explorer")
    shared_app.opened(lambda: shared_app.open(**save_all(tmp_path)))
    shared_app.press("v", "e")
    yield shared_app
    assert shared_app.take_problems() == []
