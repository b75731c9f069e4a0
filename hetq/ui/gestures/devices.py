"""Picking a device, and the short way to a program for the user's own computer."""

from hetq.analysis.fitting import on_device
from hetq.backends import devices
from hetq.plan import Plan
from hetq.ui.gestures.forms import errors_in_dialog, typed_path
from hetq.ui.gestures.registry import gesture
from hetq.ui.session.tab import Dialog, Tab


@gesture
def device_dialog(tab: Tab) -> None:
    tab.drafts.drop("profile")
    tab.dialog = Dialog("device", {"known": devices.known(), "broken": devices.broken()})


@gesture
def pick_device(tab: Tab, name: str) -> None:
    with errors_in_dialog(tab):
        title = devices.load_profile(name).title
        if name != tab.now.plan.device.profile:
            tab.studio.edit(f"Use {title}", lambda plan: on_device(plan, name))
        tab.dialog = None


@gesture
def read_profile(tab: Tab, fields: dict[str, str]) -> None:
    pick_device(tab, typed_path(fields["profile"]) or "")


@gesture
def forget_device(tab: Tab) -> None:
    """The targets stay."""

    def forgotten(plan: Plan) -> Plan:
        return plan.model_copy(update={"device": plan.device.model_copy(update={"profile": None})})

    tab.studio.edit("Name no device", forgotten)
    tab.dialog = None


@gesture
def build_for_host(tab: Tab) -> None:
    """Without calibration data only a float program can be trusted, so it is one."""

    def for_host(plan: Plan) -> Plan:
        if plan.device.profile != devices.HOST:
            plan = on_device(plan, devices.HOST)
        in_float = [name for name, target in plan.targets.items() if target.quantization == "none"]
        if tab.now.opened.data_name or not in_float:
            return plan
        return plan.model_copy(update={"default": in_float[0], "rules": ()})

    with errors_in_dialog(tab):
        tab.studio.edit("Build for this computer", for_host)
        tab.dialog, tab.awaited = None, (tab.studio.now.revision, "pte")
