"""Runs the app as a user would, and works it with a real mouse and keyboard."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from playwright.sync_api import expect

HETQ = [str(Path(sys.executable).with_name("hetq"))]
PLUGIN = str(Path(__file__).with_name("brittle_backend.py"))
THREE_WAY = str(Path(__file__).parents[2] / "assets/demo/digits/variants/three-way.json")
PATIENCE_MS = 180_000
expect.set_options(timeout=30_000)


class Server:
    """Runs `command` with a free port as its last argument."""

    def __init__(self, command, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = folder / "server.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, str(self.port)],
                cwd=folder,
                env=os.environ
                | {"HETQ_CACHE_DIR": str(folder / "cache"), "HETQ_DATA_DIR": str(folder / "data")},
                stdout=log,
                stderr=log,
                # A shell's background job ignores Ctrl-C, and its children inherit that.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def __enter__(self):
        while True:
            assert self.process.poll() is None, self.log.read_text()
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return self
            time.sleep(0.1)

    def __exit__(self, *_):
        self.interrupt()

    def interrupt(self):
        self.process.send_signal(signal.SIGINT)
        try:
            return self.process.wait(20)
        finally:
            self.process.kill()


class App:
    def __init__(self, chromium, url):
        self.url = url
        self.page = chromium.new_page(viewport={"width": 1600, "height": 1000})
        self.page.set_default_timeout(30_000)
        self._problems = []
        self.page.on("pageerror", lambda error: self._problems.append(error.stack))
        self.page.on("console", self._on_console)
        self.page.on("request", self._on_request)
        self.page.goto(url)
        self.dock = self.page.locator("aside")
        self.dialog = self.page.get_by_role("dialog")
        self.canvas().and_(self.page.locator("[data-hetq-state]")).wait_for(timeout=PATIENCE_MS)

    def _on_console(self, message):
        if "Content Security Policy" in message.text:
            self._problems.append(message.text)

    def _on_request(self, request):
        if not request.url.removeprefix("blob:").startswith((self.url, "data:")):
            self._problems.append(f"a request to {request.url}")

    def take_problems(self):
        problems, self._problems = self._problems, []
        return problems

    def reset(self):
        self.page.mouse.up()
        self.press("Escape")
        self.go("Explorer")
        if self.button("digits").count() == 0:
            self.open(model="demo:digits", data="", eval_data="", plan=THREE_WAY)
            self.button("digits").wait_for()
        self.page.locator("[data-target]").first.wait_for()
        while self.button("Undo").is_enabled():
            self.press("Control+z")
        if self.canvas(1).is_visible():
            self.press("s")
        self.button("ATen").click()
        self.page.get_by_label("Colour by").select_option("actual")
        self.page.get_by_label("Search").fill("")
        self.page.get_by_label("Search").blur()
        self.press("Escape", "v", "e")

    def settle(self):
        """Until every gesture so far is answered and painted."""
        self.page.locator("#hetq[aria-busy=false]").wait_for()

    def confirmed(self):
        self.settle()
        expect(self.canvas()).to_have_attribute("data-hetq-state", "confirmed", timeout=PATIENCE_MS)

    def verified(self):
        self.settle()
        expect(self.canvas()).to_have_attribute("data-hetq-verified", "true", timeout=PATIENCE_MS)
        self.send(do="hover", target=None)  # the panel is answered after the canvas
        return True

    def send(self, **command):
        """A gesture whose control is on another page."""
        script = '(root, detail) => root.dispatchEvent(new CustomEvent("run", { detail }))'
        self.page.locator("#hetq").evaluate(script, command)
        self.settle()

    def use_plan(self, plan):
        self.send(do="edit_plan", fields={"text": json.dumps(plan)})

    def opened(self, action):
        """Until the model that the action opens has taken over."""
        before = self.canvas().get_attribute("data-hetq-revision")
        action()
        expect(self.canvas()).not_to_have_attribute("data-hetq-revision", before)
        expect(self.button("Download .pte")).to_be_enabled()
        self.settle()

    def show(self, stage, pane=0):
        """A view with all its groups open."""
        if pane and not self.canvas(1).is_visible():
            self.press("s")
        self.page.locator(".pane").nth(pane).get_by_role("button", name=stage).click()
        self.verified()
        self.send(do="depth", depth="all", pane=pane)

    def titled(self, title):
        return [id for id, box in self.boxes().items() if box["title"] == title]

    def fetch(self, suffix):
        return self.page.request.get(f"{self.url}/hetq/download/{suffix}", timeout=PATIENCE_MS)

    def canvas(self, pane=0):
        return self.page.locator("canvas.graph").nth(pane)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).first

    def target(self, name):
        return self.page.locator(f"[data-target={json.dumps(name)}]")

    def go(self, title):
        link = self.page.locator("nav button", has_text=title)
        if "on" not in link.get_attribute("class").split():
            link.click()
            expect(link).to_contain_class("on")
        self.settle()

    def open(self, **paths):
        self.page.locator("button.model").click()
        for name, path in paths.items():
            self.dialog.locator(f"[name={name}]").fill(str(path))
        self.dialog.get_by_role("button", name="Open", exact=True).click()
        self.settle()

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
            self.settle()

    def table(self, name, pane=0):
        """What the canvas draws from: `frames`, `paint`, `selected` and the other marks."""
        script = "(canvas, name) => Object.fromEntries(canvas.viewport.scene[name])"
        return self.canvas(pane).evaluate(script, name)

    def boxes(self, pane=0):
        frames = self.table("frames", pane).values()
        return {box["id"]: box for frame in frames for box in frame["boxes"]}

    def marked(self, mark="selected", pane=0):
        """The nodes in sight that have a mark."""
        return {id for id in self.table(mark, pane) if "#" not in id}

    def camera(self):
        return self.canvas().evaluate("(canvas) => canvas.viewport.camera")

    def rect(self, id, pane=0):
        return self.canvas(pane).evaluate("(canvas, id) => canvas.viewport.locate(id)", id)

    def at(self, id, pane=0):
        """A point on a node, or on a group's title."""
        rect, box = self.rect(id, pane), self.boxes(pane)[id]
        return rect["x"] + rect["width"] * 0.6, rect["y"] + 12 * rect["height"] / box["height"]

    def pixel(self, id):
        """The colour on screen in a corner of a node."""
        return self.canvas().evaluate(
            """(canvas, id) => {
                const box = canvas.viewport.locate(id), all = canvas.getBoundingClientRect();
                const [x, y] = [box.x - all.x + box.width * 0.9, box.y - all.y + box.height * 0.85];
                return [...canvas.getContext("2d").getImageData(x, y, 1, 1).data];
            }""",
            id,
        )

    def click(self, id, pane=0, shift=False, **options):
        if shift:
            self.page.keyboard.down("Shift")
        self.page.mouse.click(*self.at(id, pane), **options)
        self.page.keyboard.up("Shift")
        self.settle()

    def trace(self, *points, release=True, button="left"):
        self.page.mouse.move(*points[0])
        self.page.mouse.down(button=button)
        for point in points[1:]:
            self.page.mouse.move(*point, steps=3)
        if release:
            self.page.mouse.up(button=button)
        self.settle()

    def drag(self, id, target, release=True):
        card = self.target(target).bounding_box()
        self.trace(self.at(id), (card["x"] + 60, card["y"] + 30), release=release)

    def download(self, control):
        with self.page.expect_download(timeout=PATIENCE_MS) as download:
            control.click()
        return Path(download.value.path())

    def export(self, name):
        self.page.get_by_text("Export", exact=True).click()
        return self.download(self.page.locator(".menu button", has_text=name))

    def plan(self):
        return self.fetch("plan.json").json()

    def runs_on(self, id):
        return self.table("paint")[id]["note"]
