"""From an edit to `data-hetq-verified` in Chromium, beside the same edit through Python.

    uv run python benchmarks/explorer_verified.py [NAME ...]

The edits are those of `live.py`. Each side has a cache of its own. Also times each page's first
display, until nothing on it is awaited. Prints Markdown tables.
"""

import argparse
import json
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import models
import psutil
import torch
from explorer_tools import browser, new_page, server, wait_until_idle
from live import BLOCKS, PLAN
from playwright.sync_api import Page

import hetq
from hetq.ui.panels.pages import PANELS

_TARGETS = "float", "cpu2", "npu"
_SERVE = (
    "import os; os.chdir({model!r}); from hetq.cli import main; sys.argv[1:] = "
    "'ui model.pt2 --data data.pt --plan plan.json --no-browser --port {port}'.split(); main()"
)
_FIRST_WORDS = "document.querySelector('aside').innerText.slice(0, 20)"
_TIME_EDIT = """(root, text) => new Promise((done) => {
    const { dataset } = document.querySelector("canvas.graph");
    const [before, start] = [dataset.hetqRevision, performance.now()];
    const detail = { do: "edit_plan", fields: { text } };
    root.dispatchEvent(new CustomEvent("run", { detail }));
    const timer = setInterval(() => {
        if (dataset.hetqRevision === before || dataset.hetqVerified !== "true") return;
        clearInterval(timer);
        done((performance.now() - start) / 1000);
    }, 10);
})"""


def edits(name: str, timed: Callable[[dict[str, Any]], float]) -> dict[str, float]:
    times = defaultdict(list)
    for block in BLOCKS[name]:
        for target in _TARGETS:
            times[target].append(timed({**PLAN, "rules": [{"target": target, "modules": [block]}]}))
        timed(PLAN)
    return {target: median(each) for target, each in times.items()}


def through_python(name: str, folder: Path) -> dict[str, float]:
    def timed(plan: dict[str, Any]) -> float:
        wait_until_idle(psutil.Process())
        start = time.perf_counter()
        project.edit(plan)
        assert project.verify().ok
        return time.perf_counter() - start

    with hetq.open(folder / "model.pt2", folder / "data.pt", PLAN) as project:
        project.verify()
        project.probe()
        return edits(name, timed)


def in_the_app(name: str, page: Page, process: psutil.Process) -> dict[str, float]:
    def timed(plan: dict[str, Any]) -> float:
        if plan is not PLAN:  # which cuts short the samples that run in the background
            wait_until_idle(process)
        return page.locator("#hetq").evaluate(_TIME_EDIT, json.dumps(plan))

    return edits(name, timed)


def first_displays(page: Page) -> str:
    cells = []
    for title in list(PANELS)[1:]:
        before, start = page.evaluate(_FIRST_WORDS), time.perf_counter()
        page.locator("nav").get_by_role("button", name=title).click()
        while page.evaluate(_FIRST_WORDS) == before:
            time.sleep(0.01)
        shown = time.perf_counter() - start
        while page.locator("aside .spinner").count():
            time.sleep(0.05)
        cells.append(f"{title} {shown:.2f} s, whole after {time.perf_counter() - start:.2f} s")
    return "; ".join(cells)


def row(name: str, folder: Path) -> str:
    torch.export.save(torch.export.export(*getattr(models, name)()), folder / "model.pt2")
    samples = [tuple(t.contiguous().clone() for t in one) for one in models.samples(name, 16)]
    torch.save(samples, folder / "data.pt")
    (folder / "plan.json").write_text(json.dumps(PLAN))
    os.environ["HETQ_CACHE_DIR"] = str(folder / "python")
    python = through_python(name, folder)
    os.environ["HETQ_CACHE_DIR"] = str(folder / "app")
    with browser() as chromium, new_page(chromium) as page, server(_SERVE, folder) as (url, served):
        page.goto(url)
        page.locator("[data-hetq-verified=true]").wait_for()
        wait_until_idle(served)
        pages = first_displays(page)
        page.locator("nav").get_by_role("button", name="explorer").click()
        app = in_the_app(name, page, served)
    cells = (f"{python[t]:.2f} → {app[t]:.2f} s ({app[t] / python[t] - 1:+.0%})" for t in _TARGETS)
    return f"| {name} | {' | '.join(cells)} | {pages} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["resnet18", "vit", "distilbert"])
    print("| Model | Cut out | To XNNPACK | To Ethos-U | Pages |\n|---|--:|--:|--:|---|")
    for model in parser.parse_args().names:
        with tempfile.TemporaryDirectory() as scratch:
            print(row(model, Path(scratch)), flush=True)
