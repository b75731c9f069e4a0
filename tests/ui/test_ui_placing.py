"""Placing ops, and what the page shows before and after the drop."""

import numpy as np
import torch
from playwright.sync_api import expect
from ui_driver import PATIENCE_MS, App

from hetq.resources import resource


def watch_states(app, op):
    app.canvas().evaluate(
        """(canvas, op) => {
            window.states = [];
            window.watcher?.disconnect();
            window.watcher = new MutationObserver(() => {
                const { hetqState, hetqRevision } = canvas.dataset;
                const note = canvas.viewport.scene.paint.get(op)?.note;
                window.states.push([Number(hetqRevision), hetqState, note]);
            });
            window.watcher.observe(canvas, { attributeFilter: ["data-hetq-state"] });
        }""",
        op,
    )


def test_drag_to_a_target_then_download_the_program_and_run_it(app):
    app.confirmed()
    before, camera = app.pixel("conv2d_5"), app.camera()
    watch_states(app, "conv2d_5")
    app.drag("reduce#1", "cpu_float")
    assert app.pixel("conv2d_5") != before
    assert app.runs_on("conv2d_5") == "cpu_float"
    assert app.plan()["rules"][-1] == {"target": "cpu_float", "modules": ["reduce"]}
    assert (app.camera(), app.marked()) == (camera, {"conv2d_5", "batch_norm_5", "relu_5"})

    # The host's runtime has no Arm backend, so the rest goes to XNNPACK too.
    for npu in ("npu_a", "npu_b"):
        app.target(npu).click()
        app.settle()
        app.drag(min(app.marked()), "cpu")
    app.confirmed()
    shown = [state for _, state, note in app.page.evaluate("states") if note == "cpu_float"]
    assert (shown[0], shown[-1]) == ("predicted", "confirmed")
    program = app.download(app.button("Download .pte"))

    import executorch.kernels.quantized  # noqa: F401
    from executorch.runtime import Runtime

    method = Runtime.get().load_program(program.read_bytes()).load_method("forward")
    data = np.load(resource("assets/demo/digits/held_out.npz"))
    images = torch.from_numpy(data["image"][:50]).reshape(-1, 1, 1, 8, 8)
    guesses = [method.execute([image])[0].argmax().item() for image in images]
    assert np.mean(guesses == data["labels"][:50].ravel()) > 0.9


def test_while_dragging_targets_show_what_they_would_take(app):
    plan = app.plan()
    app.drag("encoder#1", "cpu_float", release=False)
    expect(app.target("cpu_float")).to_contain_text("rejects", timeout=PATIENCE_MS)
    expect(app.target("cpu_float")).to_contain_text("of 15")
    expect(app.page.locator(".reasons")).to_contain_text("layer_norm")
    assert "layer_norm" in app.marked("rejected")
    app.press("Escape")
    app.page.mouse.up()
    assert (app.marked("rejected"), app.plan()) == (set(), plan)


def test_number_key_context_menu_undo_and_redo(app):
    app.click("stem#1")
    app.press("2")
    assert app.runs_on("conv2d") == "npu_b"
    app.click("conv2d", button="right")
    app.page.get_by_role("menuitem", name="cpu_float").click()
    app.settle()
    assert app.runs_on("relu") == "cpu_float"
    app.press("Control+z")
    assert app.runs_on("conv2d") == "npu_b"
    app.press("Control+Shift+z")
    assert app.runs_on("conv2d") == "cpu_float"


def test_the_latest_edit_wins_and_nothing_stale_paints(app):
    app.click("stem#1")
    watch_states(app, "conv2d")
    first = int(app.canvas().get_attribute("data-hetq-revision"))
    targets = ["npu_a", "cpu", "npu_b", "cpu", "cpu_float"]
    for key in "3234":
        app.page.keyboard.press(key)
    app.confirmed()
    states = app.page.evaluate("states")
    assert all(note == targets[revision - first] for revision, _, note in states)
    assert states[-1] == [first + 4, "confirmed", "cpu_float"]


def test_add_configure_and_remove_a_target(app):
    app.button("Add a target").click()
    app.dialog.get_by_label("Backend").select_option("ethos-u")
    app.dialog.locator("[name='option:target']").wait_for()
    app.dialog.get_by_label("Name").fill("cpu")
    app.dialog.get_by_label("Quantization").select_option("a16w8")
    app.button("Save").click()
    expect(app.dialog.get_by_role("alert")).to_contain_text("already a target")
    app.dialog.get_by_label("Name").fill("wide")
    app.button("Save").click()
    expect(app.target("wide")).to_contain_text("a16w8")
    assert app.plan()["targets"]["wide"] == {"backend": "ethos-u", "quantization": "a16w8"}

    app.button("Configure npu_b").click()
    app.button("Remove").click()
    app.settle()
    assert app.runs_on("conv2d_5") == "cpu"


def test_a_wrong_prediction_is_corrected_visibly(app):
    """Nothing is known yet of a new scheme, so it is predicted to take every op."""
    app.button("Configure cpu").click()
    app.dialog.get_by_label("Quantization").select_option("int8-dynamic")
    app.button("Save").click()
    expect(app.page.locator("button.corrected")).to_be_visible(timeout=PATIENCE_MS)
    assert "layer_norm" in app.marked("corrected")
    assert app.runs_on("layer_norm") == "portable"


def test_a_second_tab_and_a_reload_keep_the_edits(app, chromium, server):
    app.click("stem#1")
    app.press("4")
    other = App(chromium, server.url)
    other.press("e")
    assert other.runs_on("conv2d") == "cpu_float"
    other.go("Summary")
    other.page.reload()
    expect(other.dock).to_contain_text("Boundary traffic")
    other.press("Control+z")
    expect(app.target("cpu_float")).to_contain_text("0 ops")
    other.page.close()
