"""Worker processes die, hang and get cancelled without harm, and never outlive their parent."""

import gc
import os
import pickle
import subprocess
import sys
import tempfile
import time
from concurrent.futures import wait
from pathlib import Path

import numpy
import psutil
import pytest
import torch
from support import Net, cnn, plan

import hetq
from hetq.jobs.blobs import Parcel
from hetq.jobs.job import WorkerLost
from hetq.jobs.pool import Workers, shared_workers


def is_ours(pid):
    return os.getpid() in [each.pid for each in psutil.Process(pid).parents()]


def test_a_worker_that_is_killed_for_memory_says_so_and_is_replaced():
    workers = shared_workers()
    with pytest.raises(WorkerLost, match="lack of memory"):
        workers.submit(exec, "import os; os.kill(os.getpid(), 9)").result()
    assert is_ours(workers.submit(os.getpid).result())


@pytest.mark.skipif(sys.platform != "linux", reason="Only there are workers forked")
@pytest.mark.extras
def test_workers_go_on_when_the_process_that_forks_them_is_killed(monkeypatch):
    workers = Workers(1)
    try:
        psutil.Process(nursery := workers.submit(os.getppid).result()).kill()
        assert workers.submit(sum, [1, 2]).result() == 3
        monkeypatch.setenv("HETQ_TEST", "later")
        with pytest.raises(WorkerLost):
            workers.submit(os.abort).result()
        assert workers.submit(os.getppid).result() != nursery
        with pytest.raises(WorkerLost, match=r"crashed \(exit status 7\)"):
            workers.submit(os._exit, 7).result()
        assert workers.submit(os.getenv, "HETQ_TEST").result() == "later"
    finally:
        workers.shutdown()


@pytest.mark.parametrize("platform", ["linux", pytest.param("darwin", marks=pytest.mark.extras)])
def test_a_worker_that_cannot_import_its_stack_says_why(platform, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('no torch today')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("hetq.jobs.pool._FORKS", platform == "linux")
    workers = Workers(1)
    try:
        with pytest.raises(WorkerLost, match="no torch today"):
            workers.submit(sum, [1]).result()
    finally:
        workers.shutdown()


def test_a_parcel_from_a_worker_is_a_file_that_goes_with_it():
    parcel = shared_workers().submit(Parcel.of, [torch.arange(5)]).result()
    copy, path = pickle.loads(pickle.dumps(parcel, 5)), Path(parcel.unpack().path)
    assert parcel.unpack()[0].tolist() == [0, 1, 2, 3, 4] and path.exists()
    del parcel
    # The pool holds a job's outcome until its next one.
    wait([shared_workers().submit(time.sleep, 0.1) for _ in range(2 * shared_workers().count)])
    gc.collect()
    assert not path.exists() and copy.unpack()[0].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.extras
def test_a_custom_operator_without_its_library_is_named():
    @torch.library.custom_op("mine::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    with (
        hetq.open((Net(lambda m, x: twice(x)), (torch.randn(2),)), plan=plan()) as project,
        pytest.raises(hetq.HetqError, match=r"mine\.twice\.default is a custom .* --operators"),
    ):
        project.lower()


UNGUARDED_SCRIPT = """
import time, torch, hetq
project = hetq.open((torch.nn.Linear(2, 2), (torch.randn(1, 2),)))
project.lower(lambda step: (print("busy", flush=True), time.sleep(60)))
"""


def test_a_killed_process_leaves_no_worker_and_its_scratch_files_are_swept(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    with psutil.Popen([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"busy\n"
        while len(workers := parent.children(recursive=True)) < 2:
            time.sleep(0.05)
        parent.kill()
    _, alive = psutil.wait_procs(workers, timeout=30)
    assert [worker for worker in alive if worker.status() != psutil.STATUS_ZOMBIE] == []
    with hetq.open(cnn()) as project:
        project.predict()
    assert list(Path(tempfile.gettempdir()).glob(f"hetq-scratch-{parent.pid}-*")) == []


def test_workers_load_the_runtime_before_the_quantized_kernels():
    """The other order makes XNNPACK some ten times slower, and every host timing wrong."""
    loaded = shared_workers().submit(eval, "list(__import__('sys').modules)").result()
    assert loaded.index("executorch.runtime") < loaded.index("executorch.kernels.quantized")


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc")
@pytest.mark.extras
def test_a_worker_lets_go_of_each_jobs_weights(cold_cache):
    workers = Workers(1)
    try:
        with hetq.open(cnn(), plan=plan(float=["b"], tosa=["c"]), executor=workers) as project:
            assert project.verify().ok
        for _ in range(20):  # a worker tidies up at the latest when it falls idle
            maps = workers.submit(Path.read_text, Path("/proc/self/maps")).result()
            if maps.count("hetq-scratch") <= 1:
                break
            time.sleep(1.5)
    finally:
        workers.shutdown()
    assert maps.count("hetq-scratch") <= 1


def test_a_large_array_comes_back_from_a_worker():
    assert shared_workers().submit(numpy.arange, 100_000).result().sum() == 4_999_950_000
