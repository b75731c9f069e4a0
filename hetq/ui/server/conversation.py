"""One tab's exchange with the server: gestures in, and only what changed out.

The browser holds tables of keyed values. A message is `{"tables": {name: {key: value}}}`, where
null removes a key, and `"effects"`, which are commands to run once.
"""

import json
import threading
from collections.abc import Callable, Mapping
from queue import SimpleQueue
from typing import Any, Self

from hetq.ui.gestures import perform
from hetq.ui.panels.screen import Tables, dock_tables, main_tables
from hetq.ui.session.studio import Studio, explain
from hetq.ui.session.tab import Bookmark, Tab


class Conversation:
    """Gestures are handled in order, on a thread of their own. Repaints are coalesced."""

    def __init__(
        self, studio: Studio, send: Callable[[str], None], bookmarks: dict[str, Bookmark]
    ) -> None:
        self._tab = Tab(studio, bookmarks)
        self._send = send
        self._inbox: SimpleQueue[str | None] = SimpleQueue()
        self._sent: dict[str, Mapping[str, Any]] = {}
        self._heard = 0
        self._open = True

    def __enter__(self) -> Self:
        self._tab.studio.listeners.add(self._wake)
        threading.Thread(target=self._run, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._tab.studio.listeners.discard(self._wake)
        self._open = False
        self._wake()

    def hear(self, text: str) -> None:
        self._inbox.put(text)

    def _wake(self) -> None:
        self._inbox.put(None)

    def _run(self) -> None:
        while self._open:
            self._handle(self._inbox.get())
            while not self._inbox.empty():
                self._handle(self._inbox.get())
            if self._open:
                self._show(main_tables, final=False)
                # The dock's charts are slow beside the canvas, so they wait for a pause.
                if self._inbox.empty():
                    self._show(dock_tables, final=True)

    def _handle(self, text: str | None) -> None:
        if text is not None:
            self._heard += 1
            try:
                self._tab.catch_up()
                perform(self._tab, json.loads(text))
            except Exception as error:
                self._tab.say(explain(error), "error")

    def _show(self, render: Callable[[Tab], Tables], *, final: bool) -> None:
        try:
            self._tab.catch_up()
            tables = render(self._tab)
        except Exception as error:
            self._tab.say(explain(error), "error")
            tables = {}
        deltas = {name: delta(self._sent.get(name, {}), table) for name, table in tables.items()}
        self._sent.update(tables)
        effects, self._tab.effects = self._tab.effects, []
        message = {
            "tables": {name: changes for name, changes in deltas.items() if changes},
            "effects": effects,
            "answered": self._heard if final and not self._tab.holding else None,
        }
        self._send(json.dumps(message, separators=(",", ":")))


def delta(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    if old is new:
        return {}
    changed = {k: v for k, v in new.items() if (was := old.get(k)) is not v and was != v}
    return changed | dict.fromkeys(old.keys() - new.keys())
