"""Seconds to the first drawn graph of one `.pt2`, in hetq, Netron and Model Explorer.

    uv run --with netron --with ai-edge-model-explorer benchmarks/explorer_first_draw.py

Each tool is timed in two ways, with a new server and an empty browser cache each time:
from the visit to its page, once the server has gone idle; and from the start of its command.
The last column is the time until hetq's targets appear, which needs torch and the weights.
"""

import argparse
import compileall
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from explorer_tools import HETQ, browser, exported, new_page, server, wait_until_idle
from playwright.sync_api import Browser

import hetq


class Tool(NamedTuple):
    code: str
    drawn: str
    """A selector that matches once the graph is on screen."""
    takes_model_in_url: bool = False
    python: str = sys.executable


TOOLS = {
    "hetq": Tool(HETQ, "canvas[data-hetq-state]"),
    "Netron": Tool(
        "import netron; netron.start({model!r}, ('127.0.0.1', {port}), False); netron.wait()",
        "body.default .node",
    ),
    "Model Explorer": Tool(
        "from model_explorer import server; "
        "server.start(host='127.0.0.1', port={port}, no_open_in_browser=True)",
        "webgl-renderer canvas",
        takes_model_in_url=True,
    ),
}
_LOADED = {"hetq loaded": Tool(HETQ, "[data-target]")}
# Reports after the frame in which the selector matches. Netron asks before it draws a large graph.
_WATCH = """(function watch() {
    const asked = document.querySelector("body.notification #message-button");
    if (asked?.innerText !== "Cancel") asked?.click();
    if (document.querySelector(%s)) setTimeout(() => console.log("first draw"));
    else requestAnimationFrame(watch);
})()"""


def first_draw(chromium: Browser, tool: Tool, model: Path, cold: bool, picture: Path) -> float:
    with new_page(chromium) as page:
        # Without this cookie, Netron asks for consent to telemetry and waits for a click.
        page.context.add_cookies([{"name": "consent", "value": "1", "url": "http://127.0.0.1"}])
        page.add_init_script(_WATCH % json.dumps(tool.drawn))
        start = time.perf_counter()
        with server(tool.code, model, tool.python) as (url, process):
            if tool.takes_model_in_url:
                url += "/?data=" + quote(json.dumps({"models": [{"url": str(model)}]}))
            if not cold:
                wait_until_idle(process)
                start = time.perf_counter()
            with page.expect_console_message(lambda message: message.text == "first draw"):
                page.goto(url, wait_until="commit")
            seconds = time.perf_counter() - start
            page.screenshot(path=picture)
            return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18", "vit", "deep_transformer"])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "hetq-explorer"))
    options = parser.parse_args()
    # The other tools were compiled when they were installed, and a checkout may not be.
    compileall.compile_dir(Path(hetq.__file__).parent, quiet=1)
    print("| Model | From |", " | ".join(TOOLS), "| hetq sooner by |", *_LOADED, "|")
    with browser() as chromium:
        for name in options.models:
            model = exported(name, options.folder)
            for cold in (False, True):
                times: dict[str, list[float]] = {title: [] for title in TOOLS | _LOADED}
                for _ in range(options.runs):
                    for title, tool in (TOOLS | _LOADED).items():
                        picture = options.folder / f"{name}-{title}.png"
                        times[title].append(first_draw(chromium, tool, model, cold, picture))
                ours, *others, loaded = (statistics.median(each) for each in times.values())
                cells = [name, "command" if cold else "visit"]
                cells += [f"{seconds:.2f}" for seconds in (ours, *others)]
                cells += [f"{min(others) / ours:.1f}x", f"{loaded:.2f}"]
                print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
