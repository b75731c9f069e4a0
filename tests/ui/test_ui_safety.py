"""Opening files, bad input, and the server's defaults."""

import http.client
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect
from ui_driver import App, Server
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from hetq.resources import resource
from hetq.ui.server import peers

AS_NOBODY = """
import os, socket, sys
os.setuid(65534)
client = socket.socket()
client.connect((b"127.0.0.1", int(sys.argv[1])))
client.sendall(sys.argv[2].encode())
print(client.recv(100).split()[1].decode())
"""
ODD = "<img src=x onerror=window.ran=1>'\"**b**"
FACTORY = f"""
import pathlib, torch
pathlib.Path(__file__).with_suffix(".ran").touch()
def make():
    model, block = torch.nn.Sequential(), [torch.nn.Linear(4, 4), torch.nn.ReLU()]
    model.add_module({ODD.replace(".", "_")!r}, torch.nn.Sequential(*block))
    return model.eval(), (torch.ones(1, 4),)
"""


def status(server, path, method="GET", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request(method, path, headers={k.replace("_", "-"): v for k, v in headers.items()})
    return connection.getresponse().status


@pytest.mark.parametrize("path", ["/", "/_stcore/health", "/hetq/assets/js/main.js"])
def test_routes_answer_only_their_own_page(server, path):
    assert status(server, path, Origin=server.url) == 200
    assert status(server, path, Host=f"rebound.example:{server.port}") == 403
    assert status(server, path, Origin="http://other.example") == 403
    assert status(server, path, Origin="http://127.0.0.1:1") == 403
    assert status(server, path, Sec_Fetch_Site="cross-site", Sec_Fetch_Dest="script") == 403


def test_another_site_can_neither_upload_nor_download(server):
    assert status(server, "/hetq/upload?name=x", "POST", Origin="null") == 403
    link = {"Sec_Fetch_Site": "cross-site", "Sec_Fetch_Dest": "document"}
    assert status(server, "/hetq/download/plan.json", **link) == 403
    assert status(server, "/", **link) == 200


@pytest.mark.parametrize("path", ["/hetq/socket", "/_stcore/stream"])
def test_sockets_refuse_another_origin(server, path):
    with pytest.raises(InvalidStatus, match="403"):
        connect(f"ws://127.0.0.1:{server.port}{path}", origin="http://localhost:1", proxy=None)


def test_an_upload_stays_in_its_folder_and_may_be_large(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", "/hetq/upload?name=../../big.pt2", [bytes(1 << 20)] * 360)
    path = Path(json.load(connection.getresponse())["path"])
    assert (path.name, path.stat().st_size) == ("big.pt2", 360 << 20)
    assert path.parents[1].name.startswith("hetq-uploads-")
    path.unlink()


def test_an_upload_has_the_limit_of_its_kind_of_file(server):
    assert status(server, "/hetq/upload?name=m.pt2", "POST", Content_Length=str(17 << 30)) == 413
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", "/hetq/upload?name=p.json&role=plan", [bytes(8 << 20), b"{}"])
    assert connection.getresponse().read() == b"p.json is over the limit of 8 MiB."


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run a client as another user")
def test_another_user_is_refused_unless_they_have_the_token(server, app):
    def as_nobody(path, *headers):
        lines = [f"GET {path} HTTP/1.1", f"Host: 127.0.0.1:{server.port}", *headers, "", ""]
        command = [sys.executable, "-c", AS_NOBODY, str(server.port), "\r\n".join(lines)]
        return int(subprocess.check_output(command))

    upgrade = ["Connection: Upgrade", "Upgrade: websocket", "Sec-WebSocket-Version: 13"]
    upgrade.append("Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==")
    for path in ("/", "/hetq/download/plan.json", "/_stcore/health"):
        assert (as_nobody(path), status(server, path)) == (403, 200)
    assert as_nobody("/hetq/socket", *upgrade) == 403
    assert as_nobody("/", "Cookie: hetq_token=guess") == 403
    token = re.search(r"token=(\S+)", server.log.read_text())[1]
    assert as_nobody("/hetq/socket", *upgrade, f"Cookie: hetq_token={token}") == 101


@pytest.mark.parametrize("owned", [peers.is_own, peers.owned_by_process])
def test_a_connection_is_the_owners_only_while_it_is_open(owned):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()) as client:
            ends = client.getsockname(), client.getpeername()
            assert owned(*ends)
        assert not owned(*ends)


def test_bad_files_are_named_and_leave_the_project_open(app, tmp_path):
    app.open(model=tmp_path / "missing.pt2")
    expect(app.dialog.get_by_role("alert")).to_contain_text("missing.pt2")
    app.press("Escape")
    plan = app.plan() | {"rules": [{"target": "cpu", "modules": ["stemm"]}]}
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    app.open(plan=tmp_path / "plan.json")
    expect(app.dialog.get_by_role("alert")).to_contain_text("Did you mean 'stem'?")
    assert app.runs_on("conv2d") == "npu_a"


def test_starting_over_drops_the_edits_until_it_is_undone(app):
    app.click("stem#1")
    app.press("4", "o")
    app.opened(app.button("Start over").click)
    expect(app.target("npu_a")).to_contain_text("17 ops")
    app.press("Control+z")
    expect(app.target("npu_a")).to_contain_text("14 ops")


def test_a_model_data_and_a_plan_can_be_uploaded(app):
    app.press("o")
    files = {"model": "model.pt2", "data": "calibration.npz", "plan": "variants/three-way.json"}
    for field, name in files.items():
        upload = app.dialog.locator(f"[data-upload={field}]")
        upload.set_input_files(resource(f"assets/demo/digits/{name}"))
        app.page.wait_for_function(f"document.querySelector('[name={field}]').value[0] === '/'")
    app.dialog.get_by_role("button", name="Open", exact=True).click()
    expect(app.page.locator("button.model")).to_contain_text("model")
    expect(app.dock).to_contain_text("calibration.npz")
    expect(app.target("npu_b")).to_contain_text("17 ops")


def test_a_factory_runs_only_once_confirmed_and_odd_names_stay_text(app, tmp_path):
    (tmp_path / "odd.py").write_text(FACTORY)
    app.open(model=f"{tmp_path / 'odd.py'}:make", data="", plan="", eval_data="")
    expect(app.dialog).to_contain_text("runs that Python file")
    assert not (tmp_path / "odd.ran").exists()
    app.button("Run it and open").click()
    expect(app.target("cpu")).to_contain_text("2 ops")

    app.button("Configure cpu").click()
    app.dialog.get_by_label("Name").fill(ODD)
    app.button("Save").click()
    expect(app.target(ODD)).to_contain_text(ODD)
    app.click("linear")
    expect(app.dock).to_contain_text(ODD.replace(".", "_"))
    app.go("Summary")
    expect(app.dock.locator(".legendtext").first).to_have_text(ODD)
    assert app.page.locator("#hetq img").count() == 1
    assert app.page.evaluate("window.ran") is None


def test_streamlit_run_serves_on_loopback_and_stops_on_ctrl_c(chromium, tmp_path):
    script = str(resource("app.py"))
    command = [sys.executable, "-m", "streamlit", "run", script, "--server.headless=true"]
    with Server([*command, "--server.port"], tmp_path) as server:
        app = App(chromium, server.url)
        app.go("Summary")
        process = psutil.Process(server.process.pid)
        listening = {c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"}
        assert listening == {"127.0.0.1"}
        assert status(server, "/", Host="rebound.example") == 403
        assert app.take_problems() == []

        workers = process.children(recursive=True)
        assert server.interrupt() in (0, 1)
        assert psutil.wait_procs(workers, timeout=10)[1] == []
        assert "Traceback" not in server.log.read_text()
        expect(app.page.get_by_text("The server is not answering")).to_be_visible()
        app.page.close()


def test_hetq_ui_listens_on_loopback_only(server):
    connections = psutil.Process(server.process.pid).net_connections()
    assert {c.laddr.ip for c in connections if c.status == "LISTEN"} == {"127.0.0.1"}
