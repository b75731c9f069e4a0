"""Renders the templates. Everything is escaped, so a user's names stay text."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from jinja2.utils import htmlsafe_json_dumps
from markupsafe import Markup

from hetq.results.needs import MEMORIES, USES
from hetq.ui import text
from hetq.ui.panels.keys import GROWTHS, SHORTCUTS
from hetq.ui.panels.labels import FIGURES


def _do(name: str, /, **arguments: Any) -> Markup:
    """The attribute that makes an element send a command."""
    return Markup("data-do='{}'").format(htmlsafe_json_dumps({"do": name, **arguments}))


_TEMPLATES = Environment(
    loader=PackageLoader("hetq.ui"),
    autoescape=True,
    auto_reload=False,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(do=_do, text=text, FIGURES=FIGURES, GROWTHS=GROWTHS, SHORTCUTS=SHORTCUTS)
_TEMPLATES.globals.update(MEMORIES=MEMORIES, USES=USES)
_TEMPLATES.filters["source_in"] = lambda name, graph: graph.nodes[name].source


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(f"{template}.html").render(values)


def compile_first_screen() -> None:
    """To be called while the browser is still loading its scripts."""
    for template in ("parts", "header", "pane", "toolbar", "loading"):
        _TEMPLATES.get_template(f"{template}.html")
