"""Workers that note how long Arm's reference model runs, which is no work of hetq's."""

import time
from concurrent.futures import Future
from functools import cache
from pathlib import Path
from typing import Any

from hetq.jobs.pool import Workers


class Clocked(Workers):
    def __init__(self, count: int, log: Path) -> None:
        super().__init__(count)
        self._log = log

    def submit(self, job: Any, /, *args: Any) -> Future[Any]:
        return super().submit(_Clocked(job, self._log), *args)

    def reference_seconds(self) -> float:
        """Since the last call, as if the workers had shared them evenly."""
        self._log.touch()
        seconds = sum(map(float, self._log.read_text().split()))
        self._log.unlink()
        return seconds / self.count


class _Clocked:
    def __init__(self, job: Any, log: Path) -> None:
        self.job, self.log = job, log
        self.background = getattr(job, "background", False)

    def __call__(self, *args: Any) -> Any:
        _listen(self.log)
        return self.job(*args)


@cache
def _listen(log: Path) -> None:
    import tosa_reference_model as reference

    run = reference.run

    def timed(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        outputs = run(*args, **kwargs)
        with log.open("a") as file:
            print(time.perf_counter() - start, file=file)
        return outputs

    reference.run = timed
