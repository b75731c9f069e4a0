"""The command that lists device profiles."""

from typing import Annotated

import typer
from rich import filesize

from hetq.backends import devices as catalogue
from hetq.cli import show
from hetq.cli.commands import Json, app, print_json
from hetq.results.needs import MEMORIES


@app.command()
def devices(
    name: Annotated[
        str | None,
        typer.Argument(metavar="[NAME]", help="Print this profile, or check this .json file."),
    ] = None,
    as_json: Json = False,
    plan: Annotated[bool, typer.Option("--plan", help="Print a plan for it instead.")] = False,
) -> None:
    """List the devices that a plan can name."""
    if name is not None:
        from hetq.analysis.fitting import plan_for

        start = plan_for(name)
        if plan:
            return print(start.to_json(), end="")
        return print_json(catalogue.load_profile(name).model_dump(exclude_unset=True))
    if plan:
        raise typer.BadParameter("it needs the name of a device.", param_hint="--plan")
    for problem in catalogue.broken():
        show.error(problem)
    known = catalogue.known()
    if as_json:
        return print_json([{"name": key, **each.model_dump()} for key, each in known.items()])
    rows = show.table("Device", "What it is", "Backends", "Memory")
    rows.columns[0].no_wrap = True
    for key, profile in known.items():
        sizes = ((getattr(profile.memory, f"{m}_bytes"), words) for m, words in MEMORIES.items())
        memory = ", ".join(f"{filesize.decimal(size)} {words}" for size, words in sizes if size)
        rows.add_row(key, profile.title, ", ".join(profile.backends), memory)
    show.out.print(rows)
    show.out.print("hetq devices NAME prints a profile, and --plan a plan for it.", style="dim")
