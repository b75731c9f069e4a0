"""Seconds to the first drawn graph of a `.pte`, in hetq, Netron and Arm's Model Explorer extension.

    uv venv others && uv pip install -p others netron executorch-extension-model-explorer
    uv run benchmarks/program_first_draw.py --others others/bin/python vit.pte llm.pte

The extension needs another version of ExecuTorch, hence the second environment. Only its `.pte`
adapter is loaded, which spares it the imports of the rest. The clocks are `explorer_first_draw`'s.
"""

import argparse
import compileall
import statistics
import tempfile
from pathlib import Path

from explorer_first_draw import TOOLS, first_draw
from explorer_tools import browser

import hetq


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="+", type=Path)
    parser.add_argument("--others", required=True, help="the Python that has the other tools")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--pictures", type=Path, default=Path(tempfile.gettempdir()))
    options = parser.parse_args()
    compileall.compile_dir(Path(hetq.__file__).parent, quiet=1)
    explorer = TOOLS["Model Explorer"]
    extended = explorer.code.replace("port=", "extensions=['pte_adapter_model_explorer'], port=")
    tools = {
        "hetq": TOOLS["hetq"],
        "Netron": TOOLS["Netron"]._replace(python=options.others),
        "Model Explorer": explorer._replace(code=extended, python=options.others),
    }
    print("| Program | From |", " | ".join(tools), "| hetq sooner by |")
    with browser() as chromium:
        for program in options.programs:
            for cold in (True, False):
                times: dict[str, list[float]] = {title: [] for title in tools}
                for _ in range(options.runs):
                    for title, tool in tools.items():
                        picture = options.pictures / f"{program.stem}-{title}.png"
                        seconds = first_draw(chromium, tool, program.resolve(), cold, picture)
                        times[title].append(seconds)
                ours, *others = (statistics.median(each) for each in times.values())
                cells = [program.name, "command" if cold else "visit"]
                cells += [f"{seconds:.2f}" for seconds in (ours, *others)]
                print("|", " | ".join(cells), f"| {min(others) / ours:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
