"""Every tensor that passes between regions, and how it is handed off."""

from hetq.ui.canvas.overlays import target_colours
from hetq.ui.panels.markup import render
from hetq.ui.session.tab import Tab

_MOST = 200


def boundaries(tab: Tab) -> str:
    if not (result := tab.result):
        return ""
    colours = target_colours(result.plan)
    return render("panels/boundaries", tab=tab, result=result, colours=colours, most=_MOST)
