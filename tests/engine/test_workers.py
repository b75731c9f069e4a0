"""Worker processes die, hang and get cancelled without harm, and never outlive their parent."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy
import psutil
import pytest
import torch
from support import Net, cnn, plan

import hetq
from hetq.jobs.job import WorkerLost
from hetq.jobs.pool import Workers, shared_workers


def test_a_worker_that_is_killed_for_memory_says_so_and_is_replaced():
    workers = shared_workers()
    with pytest.raises(WorkerLost, match="lack of memory"):
        workers.submit(exec, "import os; os.kill(os.getpid(), 9)").result()
    assert workers.submit(os.getppid).result() == os.getpid()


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
        while not (workers := parent.children()):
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
