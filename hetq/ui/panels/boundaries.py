"""Every tensor that passes between regions, and how it is handed off."""

from hetq.ui.panels.markup import render
from hetq.ui.session.tab import Tab

_MOST = 200


def boundaries(tab: Tab) -> str:
    if not (result := tab.result):
        return ""
    colours = tab.now.colours()
    return render("panels/boundaries", tab=tab, result=result, colours=colours, most=_MOST)
