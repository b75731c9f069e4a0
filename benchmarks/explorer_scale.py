"""The explorer on large graphs: layout, frame rate, opening a group, and drop to paint.

    uv run benchmarks/explorer_scale.py

Unless a row says otherwise, the app lowers in the background throughout, as it does for a user.
"""

import argparse
import gc
import statistics
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
from explorer_tools import HETQ, browser, exported, new_page, server
from playwright.sync_api import Page

import hetq
from hetq.graph import layout
from hetq.graph.model import Graph
from hetq.ui.canvas.overlays import Overlay
from hetq.ui.canvas.pane import Pane
from hetq.ui.canvas.views import aten_view

ROOM = (1560, 820)
# Milliseconds from the next release of the mouse to the end of the frame that shows its outcome.
_TIME_CLICK = """(canvas, table) => {
    window.took = new Promise((done) => canvas.addEventListener("pointerup", ({ timeStamp }) => {
        const { viewport } = canvas;
        const read = () => table === "frames" ? viewport.scene.frames.size
            : canvas.dataset.hetqRevision;
        const before = read();
        viewport.addEventListener("painted", function check() {
            if (read() === before) return;
            viewport.removeEventListener("painted", check);
            setTimeout(() => done(performance.now() - timeStamp));
        });
    }, { once: true, capture: true }));
}"""
# Frames a second while a wheel event arrives before each frame.
_FRAME_RATE = """async (canvas, zooming) => {
    const [frames, start] = [120, performance.now()];
    const { x, y, width, height } = canvas.getBoundingClientRect();
    for (let frame = 0; frame < frames; frame++) {
        const deltaY = (frame < frames / 2 ? -1 : 1) * (zooming ? 7 : 12);
        const at = { clientX: x + width / 2, clientY: y + height / 2 };
        canvas.dispatchEvent(new WheelEvent("wheel", { deltaY, ctrlKey: zooming, ...at }));
        await new Promise(requestAnimationFrame);
    }
    return frames * 1000 / (performance.now() - start);
}"""
# The title of a closed group in the middle of the canvas, or of any box if there is none.
_MIDDLE_BOX = """(canvas, skip) => {
    const { viewport } = canvas, { frames } = viewport.scene, all = canvas.getBoundingClientRect();
    const boxes = [...frames.values()].flatMap((frame) => frame.boxes);
    const closed = boxes.filter((box) => box.kind === "group" && !frames.has(box.id));
    const groups = closed.length ? closed : boxes.filter((box) => box.kind === "group");
    const { id } = groups[(Math.floor(groups.length / 2) + skip) % groups.length];
    const rect = viewport.scene.locate(id);
    viewport.camera = { ...viewport.camera, zoom: 0.8 };
    viewport.centreOn(rect.x, rect.y);
    return [all.x + all.width / 2 + 8, all.y + all.height / 2 + 10];
}"""


def layout_seconds(graph: Graph, everything: bool) -> float:
    """From a graph to the tables that the browser draws, with nothing cached."""
    layout.arrange.cache_clear()
    layout._solve.cache_clear()
    start = time.perf_counter()
    pane = Pane("aten", ROOM)
    pane.load(aten_view(graph))
    assert pane.outline
    if everything:
        pane.outline.show([group.id for group in pane.outline.hierarchy.groups], ROOM)
    pane.tables(None, Overlay({}, {}), {})
    return time.perf_counter() - start


def settle(page: Page) -> None:
    page.locator("#hetq[aria-busy=false]").wait_for()


def toggle_times(page: Page, runs: int) -> list[float]:
    """Opens a closed group or, with all open, closes one and times opening it again."""
    canvas, times = page.locator("canvas.graph").first, []
    for run in range(runs):
        point = canvas.evaluate(_MIDDLE_BOX, run)
        pair = []
        for _ in range(2):
            before = canvas.evaluate("(canvas) => canvas.viewport.scene.frames.size")
            canvas.evaluate(_TIME_CLICK, "frames")
            page.mouse.click(*point)
            took = page.evaluate("took")
            settle(page)
            pair.append((canvas.evaluate("(c) => c.viewport.scene.frames.size") - before, took))
        times.append(max(pair)[1])
    return times


def drop_times(page: Page, runs: int, target: int) -> list[float]:
    """Each drop is a new edit: another group, onto an NPU."""
    canvas, times = page.locator("canvas.graph").first, []
    for run in range(runs):
        x, y = canvas.evaluate(_MIDDLE_BOX, run)
        card = page.locator("[data-target]").nth(target).bounding_box()
        assert card
        page.mouse.move(x + 50, y)
        page.mouse.down()
        page.mouse.move(card["x"] + 60, card["y"] + 30, steps=10)
        page.wait_for_timeout(400)
        canvas.evaluate(_TIME_CLICK, "revision")
        page.mouse.up()
        times.append(page.evaluate("took"))
        settle(page)
    return times


def report(what: str, values: list[float], unit: str) -> None:
    spread = f"{min(values):.3g} to {max(values):.3g}"
    print(f"| {what} | {statistics.median(values):.3g} {unit} | {spread} |", flush=True)


def measure_layout(model: Path, runs: int) -> None:
    with hetq.open(model) as project:
        graph = project.graph
    flat = Graph(replace(node, scope=()) for node in graph.nodes.values())
    gc.freeze()  # As the server does once a model is open.
    for title, each in (("", graph), (", no modules", flat)):
        for depth, everything in (("overview", False), ("all open", True)):
            seconds = [layout_seconds(each, everything) for _ in range(runs)]
            report(f"Layout of {len(graph.ops):,} ops, {depth}{title}", seconds, "s")
    gc.unfreeze()


def measure_gestures(page: Page, _: psutil.Process, runs: int) -> None:
    canvas = page.locator("canvas.graph").first
    report("Open a group, from the overview", toggle_times(page, runs), "ms")
    page.keyboard.press("e")
    settle(page)
    page.get_by_label("Fit (F)").first.click()
    settle(page)
    for title, zooming in (("Pan, all open, all in sight", False), ("Zoom, all open", True)):
        report(title, [canvas.evaluate(_FRAME_RATE, zooming) for _ in range(3)], "fps")
    report("Open a group, all others open", toggle_times(page, runs), "ms")
    report(
        "Pan, all open, readable", [canvas.evaluate(_FRAME_RATE, False) for _ in range(3)], "fps"
    )


def measure_drops(page: Page, process: psutil.Process, runs: int) -> None:
    """With the workers paused, the page has the cores that it would on a larger machine."""
    for title, key in (("overview", "0"), ("all open", "e")):
        page.keyboard.press(key)
        settle(page)
        report(f"Drop to painted prediction, {title}", drop_times(page, runs, 0), "ms")
        workers = process.children(recursive=True)
        try:
            for worker in workers:
                worker.suspend()
            report("The same, workers paused", drop_times(page, runs, 1), "ms")
        finally:
            for worker in workers:
                # One that was told to stop a job, and could not, has been replaced.
                with suppress(psutil.NoSuchProcess):
                    worker.resume()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["layout", "gestures", "drops"])
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "hetq-explorer"))
    options = parser.parse_args()
    if "layout" in options.parts:
        measure_layout(exported("deep_transformer", options.folder, [1250]), options.runs)
    for part, layers, measure in (
        ("gestures", [1250], measure_gestures),
        ("drops", [], measure_drops),
    ):
        if part in options.parts:
            model = exported("deep_transformer", options.folder, layers)
            with (
                browser() as chromium,
                new_page(chromium) as page,
                server(HETQ, model) as (url, process),
            ):
                page.goto(url)
                page.locator("[data-hetq-state=predicted], [data-hetq-state=confirmed]").wait_for()
                page.wait_for_timeout(20_000)  # The workers are importing ExecuTorch.
                measure(page, process, options.runs)


if __name__ == "__main__":
    main()
