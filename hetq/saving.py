"""A project's plan, history and variants, kept on disk. Only the app reads or writes them."""

import json
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import platformdirs
from pydantic import BaseModel, Field, ValidationError

from hetq.backends import registry
from hetq.errors import InputError
from hetq.files import check_output, write_atomically, write_output
from hetq.graph.model import Graph
from hetq.inputs.sources import EXAMPLE
from hetq.pipeline.history import Datasets, Timeline, Version
from hetq.plan import Plan, load_plan
from hetq.plan.rules import carry_over

if TYPE_CHECKING:
    from hetq.project import Project

FORMAT = 1
UPLOADS = "hetq-uploads-"
"""How the name of the temporary folder for uploaded files begins."""
_MOST_HISTORY = 100

DataNames = tuple[str | None, str | None]
"""Of the calibration data and of the evaluation data."""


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
    past_data: tuple[DataNames, ...] = ()
    future_data: tuple[DataNames, ...] = ()
    """One for each plan. Left out, all have the data of `sources`."""
    plan_file: str | None = None
    """A digest of the plan file, as it was last read or written."""
    earlier_plan_files: tuple[str, ...] = ()
    """The same of other files that the plan came from or went to."""
    graph: str | None = Field(default=None, pattern=r"^\w+$")
    """A digest of the model's ops."""
    colours: dict[str, int] = {}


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
        self.colours: dict[str, int] = {}
        """The number of each target's colour."""
        self.notes: list[str] = []
        """What the user should know of how the saved project was brought back."""
        self.problem: str | None = None
        """Why the latest state is not saved."""
        self.file = file_of(sources.model)
        self._project = project
        self._graph = _graph_digest(project.graph)
        self._sources = sources.absolute()
        self._seen: bytes | None = None
        self._displaced: Saved | None = None
        """The project of another model by this name, until it is safe on its shelf."""
        self._earlier_plan_files: tuple[str, ...] = ()
        self._plan_file = _digest(self._sources.plan)
        # A large model takes long to open, and the file may have changed meanwhile.
        with suppress(InputError):
            if sources.plan and load_plan(sources.plan) != project.plan:
                self._plan_file = "changed"

    def resume(
        self, *, afresh: bool = False, recall_data: bool = True, unsaved: Saved | None = None
    ) -> None:
        """Brings back what was saved, or what could not be. What was opened with it is one edit.

        That is any data that was named, and a plan file that is new or has changed. `afresh`, it
        is the opened plan in any case. `recall_data` fills in the data that was not named.
        """
        try:
            saved = self._news()
        except (OSError, InputError):
            saved = None  # `save` meets the same, and says so
        if (saved := unsaved or saved) is None:
            return
        saved, opened = self._for_this_graph(saved), self._project.timeline.present
        self.variants, self.colours = dict(saved.variants), dict(saved.colours)
        known = tuple(filter(None, (*saved.earlier_plan_files, saved.plan_file)))
        from_file = self._plan_file is not None and self._plan_file not in known
        self._earlier_plan_files = () if from_file else known
        named, before = _names(opened.datasets), (saved.sources.data, saved.sources.eval_data)
        wanted = (named[0] or before[0], named[1] or before[1]) if recall_data else named
        datasets = self._read(wanted, opened.datasets)
        timeline = self._timeline(saved, opened.plan, datasets)
        last = timeline.present
        plan = opened.plan if afresh or from_file else last.plan
        if plan != last.plan or datasets is not last.datasets:
            timeline = timeline.then(Version(plan, datasets))
        self._project.adopt(timeline)
        if plan != last.plan and not afresh:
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
            if self._displaced:
                _write(self._shelf(self._displaced.graph), self._displaced)
                self._displaced = None
            self._seen, self.problem = _write(self.file, self.contents()), None
        except OSError as error:
            self.problem = f"Cannot write to {self.file.parent}: {error.strerror}."
        except InputError as error:
            self.problem = str(error)

    def contents(self) -> Saved:
        past, present, future = self._project.timeline
        past, future = past[-_MOST_HISTORY:], future[-_MOST_HISTORY:]
        names = {each: _names(each) for each in {v.datasets for v in (*past, present, *future)}}
        data, eval_data = names[present.datasets]
        return Saved(
            format=1,
            name=self._project.name,
            sources=replace(self._sources, data=data, eval_data=eval_data),
            plan=present.plan,
            past=tuple(each.plan for each in past),
            future=tuple(each.plan for each in future),
            variants=self.variants,
            past_data=tuple(names[each.datasets] for each in past),
            future_data=tuple(names[each.datasets] for each in future),
            plan_file=self._plan_file,
            earlier_plan_files=tuple(dict.fromkeys(self._earlier_plan_files))[-_MOST_HISTORY:],
            graph=self._graph,
            colours=self.colours,
        )

    @property
    def plan_path(self) -> str | None:
        """The plan file that can be written back to."""
        path = self._sources.plan
        return path if path and not is_uploaded(path) else None

    @property
    def plan_file_changed(self) -> bool:
        return _digest(self._sources.plan) != self._plan_file

    def write_plan_file(self, path: str, plan: Plan, *, overwrite: bool = False) -> None:
        """Without `overwrite`, only the very contents that hetq last read or wrote may go."""
        check_output(path, self._project.sources)
        known = self._plan_file if _absolute(path) == self._sources.plan else None
        if not overwrite and Path(path).exists() and (not known or _digest(path) != known):
            state = "has changed on disk since hetq read it" if known else "exists already"
            raise PlanFileChanged(f"{path} {state}.")
        write_output(path, plan.to_json().encode())
        if self._plan_file and _absolute(path) != self._sources.plan:
            self._earlier_plan_files += (self._plan_file,)
        self._plan_file = _digest(path)

    def note_plan_file(self, path: str) -> None:
        """The plan has just been read from this file, so it owes nothing to any other."""
        self._plan_file, self._earlier_plan_files = _digest(path), ()

    def _for_this_graph(self, saved: Saved) -> Saved:
        """Models that share a name each keep their own project. A new one starts from the last."""
        if self._is_own(saved):
            return saved
        self._displaced = saved
        for graph in (self._graph, None):
            with suppress(OSError, ValidationError):
                if self._is_own(own := Saved.model_validate_json(self._shelf(graph).read_bytes())):
                    return own
        return saved

    def _is_own(self, saved: Saved) -> bool:
        if saved.graph:
            return saved.graph == self._graph
        return not any(self._fit(plan)[1] for plan in (saved.plan, *saved.past, *saved.future))

    def _shelf(self, graph: str | None) -> Path:
        return self.file.parent / "earlier" / f"{self.file.stem}.{graph or 'unknown'}.json"

    def _read(self, names: DataNames, opened: Datasets) -> Datasets:
        """One that cannot be read gives way to what was opened, and does not take the other."""
        named = _names(opened)
        for tried in dict.fromkeys([names, (names[0], named[1]), (named[0], names[1])]):
            try:
                return opened if tried == named else self._project.read_data(*tried)
            except InputError as error:
                if tried == names:
                    self.notes.append(f"The project's data is missing. {error} Give it again.")
        return opened

    def _timeline(self, saved: Saved, opened: Plan, datasets: Datasets) -> Timeline:
        """A step whose data is gone gets `datasets`, so that it does not bar those behind it."""
        known = {_names(datasets): datasets}
        last = saved.sources.data, saved.sources.eval_data

        def version(plan: Plan, names: DataNames) -> Version:
            if names not in known:
                there = all(
                    name in (None, EXAMPLE) or os.path.lexists(name or "") for name in names
                )
                known[names] = Datasets(*names) if there else datasets
            return Version(plan, known[names])

        def versions(plans: Sequence[Plan], names: Iterable[DataNames]) -> tuple[Version, ...]:
            steps = zip(plans, names or [last] * len(plans), strict=False)
            return tuple(version(fit, each) for plan, each in steps if (fit := self._fit(plan)[0]))

        plan, lost = self._fit(saved.plan)
        if lost:
            name = self._keep_as("before the change", saved.plan)
            said = f"Part of the saved plan no longer applies. It is whole in the variant {name!r}."
            self.notes.append("\n".join([said, *lost]))
        return Timeline(
            versions(saved.past, saved.past_data),
            version(plan or opened, last),
            versions(saved.future, saved.future_data),
        )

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
        if not self.file.exists() or (content := self.file.read_bytes()) == self._seen:
            return None
        try:
            saved = Saved.model_validate_json(content)
        except ValidationError:
            with suppress(ValueError, TypeError, KeyError):
                if json.loads(content)["format"] > FORMAT:
                    raise InputError("A later hetq saved this project. Upgrade hetq.") from None
            aside = self.file.replace(self.file.with_suffix(f".{time.time_ns()}.damaged"))
            self.notes.append(f"The saved project could not be read. It is kept as {aside}.")
            return None
        self._seen = content
        return saved


def _write(file: Path, saved: Saved) -> bytes:
    content = saved.model_dump_json(exclude_defaults=True).encode()
    file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    write_atomically(file, content)
    return content


def _names(datasets: Datasets) -> DataNames:
    def name(source: object) -> str | None:
        return _absolute(source) if isinstance(source, str) else None

    return name(datasets.data), name(datasets.eval_data)


def _graph_digest(graph: Graph) -> str:
    ops = [(node.name, node.op, node.module, node.inputs) for node in graph.ops]
    return sha256(repr(ops).encode()).hexdigest()[:16]


def _absolute(name: str) -> str:
    """A name such as `demo:digits` or `example` stays as it is."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (it may not be a path)
    if path.suffix.startswith(".py:") or (name != EXAMPLE and os.path.lexists(path)):
        return os.path.abspath(path)  # noqa: PTH100 (a link may be pointed at a newer model)
    return name


def _digest(path: str | None) -> str | None:
    with suppress(OSError):
        return sha256(Path(path).read_bytes()).hexdigest() if path else None
    return None
