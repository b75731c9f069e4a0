"""Only what changed is redone, and the latest edit wins."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Counting, cnn, on_runtime, plan, samples, sqnr, transformer

import hetq
from hetq.analysis.verify import running
from hetq.analysis.verify.runs import RunAndCompare
from hetq.calibrate.outputs import FloatOutputs
from hetq.jobs.cache import Cache
from hetq.jobs.job import key_of


def test_an_edit_lowers_only_the_region_that_changed_and_undo_and_reopening_nothing(cold_cache):
    model, counting = cnn(), Counting()
    with hetq.open(model, "example", plan=plan(float=["b"]), executor=counting) as project:
        project.lower()
        counting.lowered.clear()
        project.place("dynamic", modules=["b"])
        assert project.predict(wait=False).state == "predicted"
        project.verify()
        assert [set(region.units) for region in counting.lowered] == [project.graph.modules["b"]]
        jobs = counting.jobs
        project.undo()
        assert project.lower().state == project.predict(wait=False).state == "confirmed"
    with hetq.open(model, "example", plan=plan(dynamic=["b"]), executor=counting) as project:
        assert project.verify().pte
    assert counting.jobs == jobs


@pytest.mark.parametrize("change", ["weights", "data", "option"])
def test_whatever_affects_the_result_is_in_the_key(change):
    module, example = cnn()
    data, target = samples(example, 2), "u55"
    with hetq.open((module, example), data, plan("float", u55=["stem"])) as project:
        before = project.verify().pte
    if change == "weights":
        module.stem.bias.data[0] += 0.25
    elif change == "data":
        data[1] = (data[1][0] * 3,)
    else:
        target = "u65"
    with hetq.open((module, example), data, plan("float", **{target: ["stem"]})) as project:
        assert project.verify().pte != before


def test_an_edit_supersedes_the_work_under_way(cold_cache):
    with (
        hetq.open(cnn(), "example", plan=plan(u85=["a", "b"])) as project,
        ThreadPoolExecutor() as threads,
    ):
        started = threading.Event()
        stale = threads.submit(
            project.lower, lambda step: step.stage == "lowering" and started.set()
        )
        assert started.wait(120)
        project.place("float", modules=["a", "b"])
        with pytest.raises(hetq.Superseded):
            stale.result()
        assert [delegate.target for delegate in project.lower().delegates] == [
            "cpu",
            "float",
            "cpu",
        ]


edits = st.one_of(
    st.tuples(
        st.sampled_from(["cpu", "cpu2", "float", "tosa"]),
        st.sampled_from(["a", "b", "b.conv1", "c.relu", "head"]),
    ),
    st.sampled_from(["undo", "redo", "lower", "predict"]),
)


@given(st.lists(edits, min_size=4, max_size=8))
@settings(max_examples=5)
def test_any_sequence_of_edits_ends_in_the_pte_of_a_cold_build(tmp_path_factory, sequence):
    torch.manual_seed(0)
    model = cnn()
    with hetq.open(model, "example", plan=plan()) as project:
        for edit in sequence:
            if isinstance(edit, str):
                getattr(project, edit)()
            else:
                project.place(edit[0], modules=[edit[1]])
        warm, final = project.verify().pte, project.plan
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HETQ_CACHE_DIR", str(tmp_path_factory.mktemp("cold")))
        with hetq.open(model, "example", plan=final) as project:
            assert warm == project.verify().pte is not None


def test_a_preview_names_what_each_target_would_reject():
    with hetq.open(
        transformer(),
        plan={
            "targets": {"cpu": {"backend": "xnnpack"}, "all": {"backend": "portable"}},
            "default": "cpu",
        },
    ) as project:
        second = project.graph.modules["b"]
        assert project.preview(second)["cpu"].unknown == len(second)
        project.predict()
        seen = project.preview(second)["cpu"]
        confirmed = project.lower()
    assert seen.unknown == 0
    assert "layer_norm_1" in seen.rejected
    assert set(seen.rejected) == {name for name in second if confirmed.nodes[name].actual != "cpu"}


@pytest.mark.parametrize("damaged", ["*.val", "*"])
def test_a_damaged_cache_is_a_miss_and_fills_again(tmp_path, damaged):
    values = {key_of(number): bytes([number]) * 50_000 for number in range(4)}
    first = Cache(tmp_path)
    for key, value in values.items():
        first.put(key, value)
    first._disk.close()
    for number, file in enumerate(sorted(f for f in tmp_path.rglob(damaged) if f.is_file())):
        content = file.read_bytes()
        file.write_bytes(
            content[:-9] if number % 2 and damaged != "*" else b"?" * 99 + content[99:]
        )
    second = Cache(tmp_path, memory_bytes=1)
    for key, value in values.items():
        assert second.get(key) is None
        second.put(key, value)
        assert second.get(key) == value


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 9), st.booleans()), max_size=60))
def test_two_caches_on_one_folder_stay_in_bounds_and_never_mix_values_up(tmp_path_factory, actions):
    folder = tmp_path_factory.mktemp("bounded")
    caches = [Cache(folder, disk_bytes=500_000, memory_bytes=150_000) for _ in range(2)]
    for which, number, writes in actions:
        key, value = key_of(number), bytes([number]) * 10_000 * (number + 4)
        if writes:
            caches[which].put(key, value)
            assert caches[which].get(key) == value
        else:
            assert caches[which].get(key) in (None, value)
        assert sum(file.stat().st_size for file in folder.rglob("*.val")) <= 500_000


def test_another_executor_can_stand_in(cold_cache):
    with (
        ThreadPoolExecutor(1) as one,
        hetq.open(cnn(), "example", plan=plan(float=["b"]), executor=one) as project,
    ):
        assert project.verify().accuracy.sqnr_db > 30


def test_accuracy_comes_as_samples_run_and_a_reference_model_can_be_given_all(
    cold_cache, monkeypatch
):
    monkeypatch.setattr(running, "_REFERENCE_MACS", 1)
    module, example = cnn()
    data = samples(example, 6)
    data[-1] = (data[-1][0] * 1e3,)  # which the two first samples say nothing of
    steps, counting = [], Counting()
    given = (module, example), data[:5], plan(tosa=["b"])
    with hetq.open(*given, eval_data=data, executor=counting) as project:
        first = project.verify()
        assert (first.ok, first.accuracy.samples, first.accuracy.partial) == (True, 2, True)
        whole = project.verify(steps.append, all_samples=True, background=True)
    assert (whole.ok, whole.accuracy.samples, whole.accuracy.partial) == (False, 6, False)
    assert whole.accuracy.outputs[0].worst_sample == 5
    so_far = [step.accuracy for step in steps if step.accuracy]
    assert list(dict.fromkeys(each.samples for each in so_far)) == [2, 3, 4, 5]
    assert all(each.partial for each in so_far)
    assert so_far[0] == first.accuracy


def test_the_float_model_runs_only_to_calibrate(cold_cache):
    class Watching(Counting):
        def submit(self, job):
            assert not isinstance(job, FloatOutputs)
            assert not isinstance(job, RunAndCompare) or set(job.floats) == set(job.calls)
            return super().submit(job)

    module, example = cnn()
    data = samples(example, 11)
    with hetq.open((module, example), data, plan(), executor=Watching()) as project:
        result = project.verify()
    run = on_runtime(result.pte)
    wanted, got = (torch.cat([f(*one) for one in data]) for f in (module, lambda x: run(x)[0]))
    assert result.accuracy.sqnr_db == pytest.approx(sqnr(wanted, got), abs=0.01)
