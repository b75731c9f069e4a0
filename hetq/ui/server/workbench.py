"""The Streamlit side: the pages, and the component that each of them mounts.

The component talks to its `Tab` over a socket of its own. A rerun for each gesture would take
several times longer than the prediction that it waits for.
"""

from collections.abc import Mapping

import streamlit as st
from streamlit import config

from hetq.resources import resource

PAGES = ("explorer", "summary", "boundaries", "debug", "accuracy", "cost", "auto", "plan")
"""Each has a file in `pages/` and a panel in `hetq.ui.panels`."""

_OPTIONS = {
    "browser.gatherUsageStats": False,
    "client.toolbarMode": "minimal",
    "server.enableAgentApi": False,
    "server.fileWatcherType": "none",
}
_LOADER = """
export default (component) => {
  import(`${location.origin}/hetq/assets/js/main.js`).then(({ mount }) => mount(component));
};
"""


def configure(more: Mapping[str, object] = {}) -> None:
    for option, value in {**_OPTIONS, **more}.items():
        config.set_option(option, value)


def navigate() -> None:
    st.set_page_config(page_icon=str(resource("assets/icon.svg")), layout="wide")
    pages = [
        st.Page(resource(f"pages/{name}.py"), title=f"{name.title()} · hetq", url_path=name)
        for name in PAGES
    ]
    st.navigation(pages, position="hidden").run()


def show(page: str, *, overlay: str, dock: int) -> None:
    """The canvas coloured by `overlay`, beside the page's panel, which is `dock` pixels wide."""
    workbench = st.components.v2.component("workbench", js=_LOADER)
    mounted = workbench(
        data={"page": page, "overlay": overlay, "dock": dock}, on_navigate_change=lambda: None
    )
    if mounted.navigate in PAGES:
        st.switch_page(resource(f"pages/{mounted.navigate}.py"))
