"""`hetq generate`: a prompt, continued by the float model and by the program."""

from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from hetq.backends.registry import LANGUAGE_PLAN
from hetq.cli import show
from hetq.cli.commands import BackendFiles, Context, Data, Json, Model, app, opened, print_json
from hetq.inputs.sources import with_context


@app.command()
def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="The text to continue.", metavar="PROMPT")],
    plan: Annotated[Path | None, typer.Option(help="Without one, 4 bits on the CPU.")] = None,
    data: Data = None,
    tokens: Annotated[int, typer.Option(min=1, help="The most tokens to add.")] = 48,
    chat: Annotated[bool, typer.Option("--chat", help="Ask it as a user's turn.")] = False,
    context: Context = None,
    as_json: Json = False,
    backend_files: BackendFiles = None,
) -> None:
    """Show what an llm: model says in float and as the plan builds it."""
    model, given = with_context(model, context), (data, None, None)
    with opened(model, plan or LANGUAGE_PLAN, given, [], backend_files) as (project, progress):
        said = project.generate(prompt, tokens, chat=chat, progress=progress)
    if as_json:
        return print_json(said)
    for title, text in (("Float", said.float_text), (f"Built, {said.source}", said.text)):
        show.out.print(title, style="bold")
        show.out.print(
            Text.assemble((prompt, "dim"), said.shared, (text[len(said.shared) :], "cyan"))
        )
    show.out.print(said.verdict)
