"""The first page: Streamlit's, rearranged so that the graph is drawn before Streamlit loads."""

import re
from importlib.util import find_spec
from pathlib import Path

from hetq.resources import resource

_LOADED = re.compile(r"<script[^>]* src=[^>]*></script>|<link[^>]*>")
_TITLE = re.compile(r"<title>.*</title>")
_ASSETS = "/hetq/assets"


def streamlit_page() -> str:
    """Found without importing Streamlit, which the first picture does not wait for."""
    spec = find_spec("streamlit")
    assert spec and spec.origin
    return (Path(spec.origin).parent / "static" / "index.html").read_bytes().decode()


def front_page() -> str:
    """What Streamlit's page would load waits in a template, until `main.js` lets it in."""
    page = streamlit_page()
    scripts = (path.name for path in resource("assets/js").glob("*.js") if path.stem != "report")
    styles = (path.name for path in resource("assets/css").glob("*.css"))
    head = [
        "<title>hetq</title>",
        f'<link rel="shortcut icon" href="{_ASSETS}/icon.svg">',
        # Named here, they load side by side, not each after the one that imports it.
        *(f'<link rel="modulepreload" href="{_ASSETS}/js/{name}">' for name in scripts),
        *(f'<link rel="preload" as="style" href="{_ASSETS}/css/{name}">' for name in styles),
        f'<script type="module" src="{_ASSETS}/js/main.js"></script>',
        '<template id="streamlit">',
        *(tag for tag in _LOADED.findall(page) if 'rel="shortcut icon"' not in tag),
        "</template>",
    ]
    return _TITLE.sub(lambda _: "".join(head), _LOADED.sub("", page), count=1)
