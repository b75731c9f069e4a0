"""hetq beside `export_llm` on one Llama checkpoint: `llm.py NAME FOLDER`.

The stock program and its time are made first, unless FOLDER has them from `llm_stock.py`.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import llm_stock
from llm_judge import Judge, texts

import hetq
from hetq.backends.registry import LANGUAGE_PLAN

CALIBRATION_CHARACTERS = 12_000


def main(name: str, folder: Path) -> None:
    if not (folder / "stock.seconds").exists():
        llm_stock.export(name, folder)
    stock = float((folder / "stock.seconds").read_text())
    (data := folder / "data.txt").write_text(texts()[0][:CALIBRATION_CHARACTERS])
    (plan := folder / "plan.json").write_text(LANGUAGE_PLAN.to_json())
    programs = {"stock": folder / "stock.pte", "hetq": folder / "hetq.pte"}
    with tempfile.TemporaryDirectory() as cache:
        os.environ["HETQ_CACHE_DIR"] = cache
        start = time.perf_counter()
        given = ["--plan", plan, "--data", data, "-o", programs["hetq"]]
        subprocess.run([sys.executable, "-m", "hetq", "build", f"llm:{name}", *given], check=True)
        cold = time.perf_counter() - start
        print(f"RESULT cold {cold:.1f} s against {stock:.0f} s: {stock / cold:.1f}x", flush=True)
        with hetq.open(f"llm:{name}", data, plan) as project:
            edits = []
            for layer in (3, 9, 15, 21):  # the first starts the workers, and is not counted
                start = time.perf_counter()
                project.place("cpu_8bit", modules=f"model.layers.{layer}")
                assert project.verify().ok
                edits.append(time.perf_counter() - start)
        edit = median(edits[1:])
        print(f"RESULT edit {edit:.1f} s: {stock / edit:.1f}x {edits}", flush=True)
    judge = Judge(name, folder / "tokenizer")
    speeds = judge.speeds(programs)
    for kind, pte in programs.items():
        figures = pte.stat().st_size, *judge.quality(pte), *speeds[kind]
        names = "bytes", "kl", "same_token", "prefill_per_s", "decode_per_s"
        print("\nRESULT", kind, json.dumps(dict(zip(names, figures, strict=True))), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).resolve())
