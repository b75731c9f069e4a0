import io
import json
import zipfile

import pytest
import torch
from playwright.sync_api import expect
from tiny import save_all
from ui_driver import HETQ, PATIENCE_MS, App, Server


def test_picking_a_device_fills_the_tray_and_can_be_undone(app):
    app.button("Pick a device").click()
    app.dialog.get_by_label("Your own profile").fill("missing.json")
    app.button("Use it").click()
    expect(app.dialog.get_by_role("alert")).to_contain_text("no profile file missing.json")
    app.dialog.locator("[data-device=host]").click()
    expect(app.page.locator("[data-target]")).to_have_count(2)
    expect(app.button("Pick a device")).to_contain_text("This computer")
    app.press("Control+z")
    app.use_plan(app.plan() | {"device": {"profile": "host"}})
    expect(app.target("npu_b")).to_contain_text("not on device")
    expect(app.target("cpu")).not_to_contain_text("not on device")


@pytest.mark.extras
def test_the_demo_is_on_a_real_device_and_a_newcomer_gets_a_program_in_two_clicks(
    chromium, tmp_path
):
    from executorch.runtime import Runtime

    with Server([*HETQ, "ui", "--no-browser", "--port"], tmp_path) as server:
        app = App(chromium, server.url)
        app.verified()
        expect(app.button("Pick a device")).to_contain_text("Ethos-U85 under Linux")
        app.go("Summary")
        expect(app.dock.locator("#needs")).to_contain_text("It can run on ethos-u85-linux.")
        app.go("Plan")
        expect(app.dock.locator(".variant")).to_contain_text("three-way")
        firmware = app.download(app.dock.get_by_role("button", name="Firmware"))
        expect(app.page.locator(".toasts")).to_contain_text("EthosUBackend, XnnpackBackend")
        with zipfile.ZipFile(io.BytesIO(firmware.read_bytes())) as archive:
            assert b"COP2" in archive.read("model.pte") and b"ARENA" in archive.read("model.h")

        app.go("Explorer")
        model = save_all(tmp_path)["model"]
        app.opened(lambda: app.open(model=model))
        expect(app.dock.locator("#start [data-device=corstone-300]")).to_be_visible()
        pte = app.download(app.button("Get a .pte for this computer")).read_bytes()
        expect(app.dock.locator("#start")).to_have_count(0)
        assert app.take_problems() == []
        app.page.close()
    program, x = Runtime.get().load_program(pte), torch.randn(1, 4, 6, 6)
    [got] = program.load_method("forward").execute([x])
    torch.testing.assert_close(got, torch.export.load(model).module()(x), atol=1e-4, rtol=1e-3)


@pytest.mark.extras
def test_figures_from_the_users_command_say_so(chromium, tmp_path):
    class Same(torch.nn.Module):
        def forward(self, x):
            return x.abs()

    torch.export.save(torch.export.export(Same(), (torch.rand(4),)), tmp_path / "m.pt2")
    plan = {"targets": {"plain": {"backend": "portable"}}, "default": "plain"}
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    (tmp_path / "board").write_text('#!/bin/sh\ncp "${2#*=}" "${3#*=}-0.bin"\n')
    (tmp_path / "board").chmod(0o755)
    line = "ui m.pt2 --plan plan.json --data example --run-with ./board --no-browser --port"
    with Server([*HETQ, *line.split()], tmp_path) as server:
        app = App(chromium, server.url)
        app.verified()
        app.go("Accuracy")
        expect(app.dock).to_contain_text("measured by the command board")
        app.go("Cost")
        expect(app.dock).to_contain_text("board wrote no ETDump", timeout=PATIENCE_MS)
        app.page.close()
    assert not any("board" in file.read_text() for file in (tmp_path / "data").rglob("*.json"))
