"""A seeded walk through the app's gestures, beside a plain record of what undo must reach.

It drives the studio and its tabs as the socket does, since a restart then takes no time.
"""

import json
import random
import shutil
import time
from dataclasses import asdict
from pathlib import Path
from tempfile import mkdtemp

import pytest
from tiny import Block, save_all, save_data, save_model

from hetq.errors import InputError
from hetq.saving import UPLOADS, Sources, data_folder
from hetq.ui.gestures import perform
from hetq.ui.session.studio import Studio
from hetq.ui.session.tab import Tab

PLAN = {
    "targets": {"a": {"backend": "portable"}, "b": {"backend": "portable"}},
    "default": "a",
}


class Walk:
    def __init__(self, folder, seed):
        self.folder, self.chance = folder, random.Random(seed)
        self.files = {role: str(path) for role, path in save_all(folder, PLAN).items()}
        self.others = [str(save_data(folder / f"more{n}.npz", n)) for n in (2, 3)]
        self.models = [self.files["model"], str(save_model(folder / "block.pt2", Block))]
        self.records = {}
        """For each project, its states in order and the place of the present among them."""
        self.start(Sources(self.files["model"], self.files["data"], self.files["plan"]))
        self.note()

    def start(self, sources):
        self.studio = Studio(sources)
        self.studio.open(sources)
        self.tabs = [Tab(self.studio), Tab(self.studio)]
        self.settle()

    def settle(self):
        while self.studio.now.loading or self.studio.searcher.about(self.studio.now.subject).stop:
            self.studio.painted()
            time.sleep(0.005)

    def do(self, gesture, **arguments):
        """In either tab. Says whether it was refused."""
        tab = self.chance.choice(self.tabs)
        tab.catch_up()
        tab.dialog, tab.effects, tab.plan_error = None, [], None
        if ops := arguments.pop("ops", None):
            tab.select(ops)
        if target := arguments.pop("editing", None):
            perform(tab, {"do": "target_dialog", "target": target})
        try:
            perform(tab, {"do": gesture, **arguments})
        except InputError:
            return True
        self.settle()
        tab.drafts.drop("plan")
        said = any(effect.get("tone") == "error" for effect in tab.effects)
        opening = tab.dialog and "submitted" in tab.dialog.fields and self.studio.now.load_error
        return bool(said or opening or tab.plan_error or (tab.dialog and tab.dialog.error))

    @property
    def state(self):
        project = self.studio.now.opened
        return project.plan.to_json(), project.data_name

    @property
    def record(self):
        now = self.studio.now
        key = UPLOADS in now.sources.model or now.sources.model, len(now.graph.ops)
        return self.records.setdefault(key, {"states": [], "at": -1})

    def note(self):
        """A change is one step, and no change is none."""
        record = self.record
        if record["at"] < 0 or record["states"][record["at"]] != self.state:
            record["at"] += 1
            record["states"][record["at"] :] = [self.state]

    def unchanged(self):
        record = self.record
        assert self.state == record["states"][record["at"]]

    def refused(self, gesture, **arguments):
        def everything():
            now, files = self.studio.now, sorted(data_folder().rglob("*.json"))
            return (
                now.sources,
                now.opened.timeline,
                now.kept.variants,
                [*map(Path.read_bytes, files)],
            )

        before = everything()
        assert self.do(gesture, **arguments), gesture
        assert everything() == before, gesture

    def accepted(self, gesture, **arguments):
        assert not self.do(gesture, **arguments), gesture
        self.note()

    def fields(self, **changes):
        return {
            role: name or "" for role, name in asdict(self.studio.now.sources).items()
        } | changes

    def switch(self, model):
        if model != self.studio.now.sources.model:
            assert not self.do("open_files", fields={"model": model}, whole=True)
            if self.record["states"]:
                self.unchanged()
            else:
                self.accepted("edit_plan", fields={"text": json.dumps(PLAN)})

    def open(self):
        self.switch(self.chance.choice(self.models))

    def upload(self):
        self.switch(self.uploaded(self.chance.choice(self.models)))

    def uploaded(self, model):
        return shutil.copy(model, f"{mkdtemp(prefix=UPLOADS, dir=self.folder)}/model.pt2")

    def failed_open(self):
        (bad := self.folder / "bad.json").write_text(json.dumps(PLAN | {"default": "c"}))
        for model in (self.studio.now.sources.model, *self.models):
            wrong = self.chance.choice([{"plan": str(bad)}, {"eval_data": "absent.npz"}])
            fields = self.fields(model=model, data=self.others[0], **wrong)
            self.refused("open_files", fields=fields, whole=True)

    def edit(self):
        ops = self.chance.sample([node.name for node in self.studio.now.graph.ops], 2)
        target = self.chance.choice(list(self.studio.now.plan.targets))
        for _ in range(2):
            self.accepted("place", target=target, ops=ops)

    def failed_edit(self):
        self.refused("place", target="absent", ops=["conv2d"])
        self.refused(
            "edit_plan", fields={"text": json.dumps(PLAN | {"boundaries": {"x_": "float"}})}
        )
        self.refused("remove_target", target=self.studio.now.plan.default)
        self.refused("keep_variant", fields={"name": " "})
        self.refused("undo", revision=-1)

    def data(self):
        choices = {*self.others, "example"} - {self.studio.now.sources.data}
        self.accepted("open_files", fields=self.fields(data=self.chance.choice(sorted(choices))))

    def undo(self):
        self.travel("undo", -1)

    def redo(self):
        self.travel("redo", 1)

    def travel(self, gesture, step):
        if (record := self.record)["at"] + step in range(len(record["states"])):
            assert not self.do(gesture)
            record["at"] += step
            self.unchanged()

    def search_and_apply(self):
        """What is edited between the two must stay."""
        self.accepted("edit_plan", fields={"text": json.dumps(PLAN)})
        assert not self.do("find_plan", fields={"goal:min_sqnr_db": "20"})
        self.unchanged()
        self.accepted(
            "edit_plan", fields={"text": json.dumps(PLAN | {"require": {"max_delegates": 9}})}
        )
        self.accepted("place", target="a", ops=["add"])
        fields = {"name": "renamed", "backend": "portable"}
        self.accepted("save_target", fields=fields, editing="b")
        found = self.studio.searcher.about(self.studio.now.subject).proposal.candidates
        self.accepted("apply_candidate", index=next(n for n, c in enumerate(found) if c.plan.rules))
        plan = self.studio.now.plan
        assert (plan.require.max_delegates, plan.require.min_sqnr_db) == (9, 20)
        assert (plan.rules[0].target, plan.rules[-1].nodes) == ("renamed", ("add",))

    def start_over(self):
        self.accepted("reopen")

    def restart(self):
        """Without `--data`, and with the plan file that there was before another was written."""
        sources = self.studio.now.sources
        assert not self.do("write_plan", fields={"path": f"{mkdtemp(dir=self.folder)}/plan.json"})
        self.studio.close()
        self.start(Sources(sources.model, plan=sources.plan))
        self.unchanged()

    def reach_every_state(self):
        for model in (*self.models, *map(self.uploaded, self.models)):
            self.switch(model)
            for step in (self.redo, self.undo):
                for _ in self.record["states"]:
                    step()


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.extras) for n in (1, 2, 3))]
)
def test_a_refused_action_changes_nothing_and_each_state_can_be_reached_again(
    tmp_path, monkeypatch, seed
):
    monkeypatch.setenv("HETQ_DATA_DIR", str(tmp_path / "saved"))
    walk = Walk(tmp_path, seed)
    often = ["edit", "edit", "data", "undo", "redo", "open", "upload"]
    steps = 4 * often + 2 * ["failed_open", "failed_edit", "start_over", "restart"]
    steps = [*steps * (3 if seed else 1), "search_and_apply"]
    walk.chance.shuffle(steps)
    try:
        for step in steps:
            getattr(walk, step)()
        walk.reach_every_state()
    finally:
        walk.studio.close()
