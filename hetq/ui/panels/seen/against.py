"""hetq's program beside the script's."""

from hetq.ui.panels.markup import render
from hetq.ui.session import runs
from hetq.ui.session.snapshot import Step
from hetq.ui.session.tab import Tab

_AGAINST = "against"


def against(tab: Tab) -> str:
    """For the top of a project's first two pages, if it went on from a script."""
    now, origin = tab.now, runs.origin_of(tab.now.sources)
    wanted = tab.page == "summary" or (tab.page == "explorer" and not tab.selection)
    if not (origin and now.project and wanted):
        return ""
    from hetq.seen import comparing

    script = origin[1].method
    found = tab.studio.ask(now, _AGAINST, lambda p: comparing.against(script, p), Step.CHECKED)
    failure = now.failures.get(_AGAINST) or now.failure
    return render("seen/against", tab=tab, name=origin[1].name, found=found, failure=failure)
