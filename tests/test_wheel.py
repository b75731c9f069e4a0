"""hetq as users install it: from a wheel and from a git URL, outside the checkout."""

import os
import shutil
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.wheel


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_hetq_builds_the_demo_and_opens_the_app(source, tmp_path):
    def run(*command):
        subprocess.run(command, check=True, cwd=tmp_path, stdout=subprocess.DEVNULL)

    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("uv", "build", "--quiet", "--wheel", "--out-dir", tmp_path, ROOT)
        [requirement] = tmp_path.glob("*.whl")
    run("uv", "venv", "--quiet", "env")
    run("uv", "pip", "install", "--quiet", "--compile-bytecode", "--python", "env", requirement)
    hetq = shutil.which("hetq", path=tmp_path / "env" / ("Scripts" if os.name == "nt" else "bin"))
    [plan] = (ROOT / "assets" / "demo" / "digits").glob("plan*.json")
    run(hetq, "build", "demo:digits", "--plan", plan, "-o", "digits.pte")
    assert b"EthosUBackend" in (tmp_path / "digits.pte").read_bytes()

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = subprocess.Popen([hetq, "--no-browser", "--port", str(port)], cwd=tmp_path)
    try:
        wait_for(url := f"http://127.0.0.1:{port}")
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page()
            page.goto(url)
            assert page.wait_for_selector('[data-hetq-state="confirmed"]', timeout=180_000)
    finally:
        server.terminate()
        server.wait(30)


def wait_for(url):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(240):
        try:
            return direct.open(url).close()
        except OSError:
            time.sleep(0.25)
    pytest.fail("The server did not start")
