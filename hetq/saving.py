"""A project's plan, history and variants, kept on disk. Only the app reads or writes them."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import platformdirs
from pydantic import BaseModel, ValidationError

from hetq.backends import registry
from hetq.errors import InputError
from hetq.files import write_atomically, write_output
from hetq.plan import Plan, load_plan
from hetq.plan.rules import carry_over

if TYPE_CHECKING:
    from hetq.project import Project

FORMAT = 1
UPLOADS = "hetq-uploads-"
"""How the name of the temporary folder for uploaded files begins."""
_MOST_HISTORY = 100


@dataclass(frozen=True, slots=True)
class Sources:
    model: str
    data: str | None = None
    plan: str | None = None
    eval_data: str | None = None

    def absolute(self) -> "Sources":
        """The same files, from any working folder."""
        return Sources(**{role: name and _absolute(name) for role, name in asdict(self).items()})


class Saved(BaseModel):
    """The file's contents."""

    format: Literal[1]
    name: str
    sources: Sources
    plan: Plan
    past: tuple[Plan, ...] = ()
    future: tuple[Plan, ...] = ()
    variants: dict[str, Plan] = {}
    plan_file: str | None = None
    """A digest of the plan file, as it was last read or written."""


class PlanFileChanged(InputError):
    """Someone else has written to the plan file."""


def data_folder() -> Path:
    return Path(os.environ.get("HETQ_DATA_DIR") or platformdirs.user_data_dir("hetq"))


def is_uploaded(name: str) -> bool:
    return any(part.startswith(UPLOADS) for part in Path(name).parts)


def file_of(model: str) -> Path:
    """There is one saved project for each model. An upload is known by its file's name."""
    key = Path(model).name if is_uploaded(model) else _absolute(model)
    return data_folder() / "projects" / f"{sha256(os.fsencode(key)).hexdigest()[:24]}.json"


def recent(most: int = 6) -> Iterator[Saved]:
    """The latest first."""
    with suppress(OSError):
        files = (data_folder() / "projects").glob("*.json")
        for file in sorted(files, key=lambda file: -file.stat().st_mtime_ns)[:most]:
            with suppress(ValidationError):
                yield Saved.model_validate_json(file.read_bytes())


class Keeper:
    """Keeps one open project. The caller makes one call at a time."""

    def __init__(self, project: "Project", sources: Sources) -> None:
        self.variants: dict[str, Plan] = {}
        self.notes: list[str] = []
        """What the user should know of how the saved project was brought back."""
        self.problem: str | None = None
        """Why the latest state is not saved."""
        self._project = project
        self._sources = sources.absolute()
        self._file = file_of(sources.model)
        self._seen: bytes | None = None
        self._plan_file = _digest(self._sources.plan)
        # A large model takes long to open, and the file may have changed meanwhile.
        with suppress(InputError):
            if sources.plan and load_plan(sources.plan) != project.plan:
                self._plan_file = "changed"

    def resume(self, *, history: bool = True) -> None:
        """Brings back what was saved. A plan file that is new or changed becomes the last edit."""
        try:
            saved = self._news()
        except (OSError, InputError):
            return  # `save` meets the same, and says so
        if saved is None:
            return
        self.variants = dict(saved.variants)
        if not history:
            return
        project, opened = self._project, self._project.plan
        plan, lost = self._fit(saved.plan)
        if lost:
            name = self._keep_as("before the change", saved.plan)
            said = f"Part of the saved plan no longer applies. It is whole in the variant {name!r}."
            self.notes.append("\n".join([said, *lost]))
        past, future = (
            [fitted for each in plans if (fitted := self._fit(each)[0])]
            for plans in (saved.past, saved.future)
        )
        project.restore(past, plan or opened, future)
        if self._plan_file and self._plan_file != saved.plan_file and project.plan != opened:
            project.edit(opened)
            self.notes.append("The plan is that of the file. Undo returns to the saved one.")

    def save(self, sources: Sources) -> None:
        """Sets `problem` if it cannot, and then leaves the last saved state whole."""
        before, self._sources = self._sources, sources.absolute()
        if self._sources.plan != before.plan:
            self._plan_file = _digest(self._sources.plan)
        try:
            if theirs := self._news():
                self.variants = theirs.variants | self.variants
                if theirs.plan not in (self._project.plan, *self.variants.values()):
                    name = self._keep_as("from another server", theirs.plan)
                    self.notes.append(f"Another hetq saved this project. Its plan is in {name!r}.")
            past, future = self._project.history
            saved = Saved(
                format=1,
                name=self._project.name,
                sources=self._sources,
                plan=self._project.plan,
                past=past[-_MOST_HISTORY:],
                future=future[-_MOST_HISTORY:],
                variants=self.variants,
                plan_file=self._plan_file,
            )
            content = saved.model_dump_json(exclude_defaults=True).encode()
            self._file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            write_atomically(self._file, content)
            self._seen, self.problem = content, None
        except OSError as error:
            self.problem = f"Cannot write to {self._file.parent}: {error.strerror}."
        except InputError as error:
            self.problem = str(error)

    @property
    def plan_path(self) -> str | None:
        """The plan file that can be written back to."""
        path = self._sources.plan
        return path if path and not is_uploaded(path) else None

    def write_plan_file(self, path: str, *, overwrite: bool = False) -> None:
        """Without `overwrite`, replaces only the very contents that hetq last read or wrote."""
        known = self._plan_file if _absolute(path) == self._sources.plan else None
        if not overwrite and Path(path).exists() and (not known or _digest(path) != known):
            state = "has changed on disk since hetq read it" if known else "exists already"
            raise PlanFileChanged(f"{path} {state}.")
        write_output(path, self._project.plan.to_json().encode())
        self._plan_file = _digest(path)

    def read_plan_file(self, path: str) -> None:
        digest = _digest(path)
        self._project.edit(load_plan(path))
        self._plan_file = digest

    def _fit(self, plan: Plan) -> tuple[Plan | None, list[str]]:
        try:
            registry.adapters(plan)
        except InputError as error:
            return None, [str(error)]
        return carry_over(plan, self._project.graph)

    def _keep_as(self, name: str, plan: Plan) -> str:
        while self.variants.get(name, plan) != plan:
            name += "'"
        self.variants = self.variants | {name: plan}
        return name

    def _news(self) -> Saved | None:
        """What the file holds, unless this keeper has seen that already."""
        if not self._file.exists() or (content := self._file.read_bytes()) == self._seen:
            return None
        try:
            saved = Saved.model_validate_json(content)
        except ValidationError:
            with suppress(ValueError, TypeError, KeyError):
                if json.loads(content)["format"] > FORMAT:
                    raise InputError("A later hetq saved this project. Upgrade hetq.") from None
            aside = self._file.replace(self._file.with_suffix(f".{time.time_ns()}.damaged"))
            self.notes.append(f"The saved project could not be read. It is kept as {aside}.")
            return None
        self._seen = content
        return saved


def _absolute(name: str) -> str:
    """A name such as `demo:digits` stays as it is."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (it may not be a path)
    if path.suffix.startswith(".py:") or os.path.lexists(path):
        return os.path.abspath(path)  # noqa: PTH100 (a link may be pointed at a newer model)
    return name


def _digest(path: str | None) -> str | None:
    with suppress(OSError):
        return sha256(Path(path).read_bytes()).hexdigest() if path else None
    return None
