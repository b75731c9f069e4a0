"""Building on a Dask cluster whose workers cannot see this process's scratch folder."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from support import cnn, plan, samples

import hetq

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.extras
PLAN = plan(float=["b"], tosa=["c"])


class Machines:
    """A scheduler, and workers that each have a temporary folder and a cache of their own."""

    def __init__(self, folder):
        self.folder, self.workers = folder, []
        self.cluster = distributed.LocalCluster(n_workers=0, dashboard_address=None)
        self.client = distributed.Client(self.cluster, set_as_default=False)

    def add(self, **variables):
        (own := self.folder / f"worker{len(self.workers)}").mkdir()
        places = dict.fromkeys(["TMPDIR", "HETQ_CACHE_DIR"], str(own))
        command = [sys.executable, "-P", "-m", "distributed.cli.dask_worker", "--no-nanny"]
        command += ["--no-dashboard", "--nthreads=1", "--host=127.0.0.1", f"--name={own.name}"]
        self.workers.append(
            subprocess.Popen([*command, self.address], env=os.environ | places | variables)
        )

    @property
    def address(self):
        return self.cluster.scheduler_address

    def blobs(self):
        return {file: file.stat().st_mtime_ns for file in self.folder.glob("worker*/**/hetq-*/*")}

    def close(self):
        for worker in self.workers:
            worker.kill()
        self.client.close()
        self.cluster.close()


@pytest.fixture
def machines(tmp_path):
    yield (made := Machines(tmp_path))
    made.close()


def test_two_workers_give_the_local_bytes_also_when_one_is_killed(machines, cold_cache):
    machines.add(), machines.add()
    module, example = cnn()
    given = (module, example), samples(example, 20), PLAN
    with hetq.open(*given) as project:
        wanted = project.verify()
    machines.client.wait_for_workers(2)

    cold_cache()
    with hetq.open(*given, executor=machines.client.get_executor()) as project:
        project.lower()
        sent = machines.blobs()
        assert {file.relative_to(machines.folder).parts[0] for file in sent} == {
            "worker0",
            "worker1",
        }
        result = project.verify()
        assert result.pte == wanted.pte is not None
        assert result.accuracy == wanted.accuracy
        assert sent.items() <= machines.blobs().items(), "a blob was sent again"
        children = (c for w in machines.workers for c in psutil.Process(w.pid).children(True))
        mapped = {each.path for child in children for each in child.memory_maps()}
        assert not [path for path in mapped if f"hetq-scratch-{os.getpid()}-" in path]
    assert not machines.blobs()

    def kill_one_that_is_lowering():
        lowering.wait()
        while not (busy := [a for a, tasks in machines.client.processing().items() if tasks]):
            time.sleep(0.002)
        os.kill(machines.client.run(os.getpid)[busy[0]], signal.SIGKILL)

    cold_cache()
    lowering = threading.Event()
    threading.Thread(target=kill_one_that_is_lowering, daemon=True).start()
    with hetq.open(*given, executor=machines.client) as project:
        result = project.verify(lambda step: step.stage == "lowering" and lowering.set())
    assert {worker.poll() for worker in machines.workers} == {None, -signal.SIGKILL}
    assert result.pte == wanted.pte


def test_the_command_line_names_a_cluster(machines, tmp_path, cold_cache):
    def build(name, *more):
        cold_cache()
        command = ["build", "model.pt2", "--plan", "plan.json", "--data", "example", "-o", name]
        run = [sys.executable, "-m", "hetq", *command, *more]
        return subprocess.run(run, cwd=tmp_path, capture_output=True, text=True)

    machines.add()
    torch.export.save(torch.export.export(*cnn()), tmp_path / "model.pt2")
    (tmp_path / "plan.json").write_text(json.dumps(PLAN))
    assert build("here.pte").returncode == 0
    assert (done := build("there.pte", "--cluster", machines.address)).returncode == 0, done.stderr
    assert (tmp_path / "there.pte").read_bytes() == (tmp_path / "here.pte").read_bytes()
    assert psutil.Process(machines.workers[0].pid).children(), "the cluster did no work"
    mistyped = build("no.pte", "--cluster", "tpc://127.0.0.1")
    assert mistyped.returncode == 2
    assert "Cannot reach a Dask scheduler at tpc://127.0.0.1" in mistyped.stderr


def test_a_worker_with_another_hetq_is_refused(machines, tmp_path, cold_cache):
    shutil.copytree(Path(hetq.__file__).parent, other := tmp_path / "other" / "hetq")
    with (other / "errors.py").open("a") as file:
        file.write("# changed\n")
    machines.add(PYTHONPATH=str(other.parent))
    with (
        hetq.open(cnn(), "example", PLAN, executor=machines.client) as project,
        pytest.raises(hetq.HetqError, match="another version of hetq"),
    ):
        project.lower()
