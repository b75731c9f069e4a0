"""Delegates, and ops left on the CPU, on Ethos-U85 and Hexagon: each vendor's flow beside hetq's.

    uv run --extra qnn python benchmarks/npus.py [NAME ...] [--npu u85] [--scheme a16w8] [--ops]

Both get the whole model, 8 samples, and nothing but the NPU and portable kernels. The ops are those
of the Edge graph, conversions included. Each cell has the delegates, those ops, and the SQNR,
simulated, on 2 other samples.
"""

import argparse
import contextlib
import copy
import json
import logging
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import models
import torch
from programs import sqnr
from torch.utils._pytree import tree_leaves
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import hetq
from hetq.backends.qnn import libraries
from hetq.ir import ops

TARGETS = {"u85": {"backend": "ethos-u"}, "hexagon": {"backend": "qnn"}}
MODELS = ["resnet18", "minilm", "distilbert", "deit_tiny", "dinov2", "t5_encoder"]
Outcome = tuple[list[str], float]
"""The name of each op of the Edge graph, and the SQNR."""


def by_arm(program: Any, samples: Any, wide: bool) -> tuple[Any, Any]:
    from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
    from executorch.backends.arm.quantizer import arm_quantizer as arm
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

    spec = EthosUCompileSpec("ethos-u85-256")
    configs = arm.get_symmetric_quantization_config, arm.get_symmetric_a16w8_quantization_config
    quantizer = arm.EthosUQuantizer(spec).set_global(configs[wide]())
    prepared = prepare_pt2e(program.module(check_guards=False), quantizer)
    for sample in samples:
        prepared(*sample)
    exported = torch.export.export(quantized := convert_pt2e(prepared), samples[0])
    how = {"compile_config": EdgeCompileConfig(_check_ir_validity=False)}
    return quantized, lambda: to_edge_transform_and_lower(
        exported, partitioner=[EthosUPartitioner(spec)], **how
    )


def by_qualcomm(program: Any, samples: Any, wide: bool) -> tuple[Any, Any]:
    libraries.load()
    import qnn_stock

    quantized = qnn_stock.quantized(program, samples, wide)
    return quantized, lambda: qnn_stock.lowered(quantized, samples[0])


@torch.no_grad()
def theirs(npu: str, scheme: str, module: Any, program: Any, data: Any) -> Outcome | str:
    flow = by_arm if npu == "u85" else by_qualcomm
    try:
        with libraries.keeping_mkldnn(), contextlib.redirect_stdout(None):
            quantized, lower = flow(copy.deepcopy(program), data[0], scheme == "a16w8")
            db = sqnr(lambda sample: tree_leaves(quantized(*sample)), module, data[1])
            nodes = lower().exported_program().graph.nodes
    except Exception as error:
        logging.error("%s", str(error)[:300])
        return f"raises {type(error).__name__}"
    return [ops.name_of(node.target) for node in nodes if node.op == "call_function"], db


def ours(npu: str, scheme: str, program: Any, data: Any) -> Outcome | str:
    target = TARGETS[npu] | {"quantization": scheme}
    plan = {"targets": {"npu": target}, "default": "npu"}
    with hetq.open(program, data[0], plan, eval_data=data[1]) as project:
        if not (result := project.link()).ok:
            return result.findings[0].kind
        errors, nodes = project.node_errors(), project.graph.nodes.values()
        last = next(node for node in nodes if node.kind == "output").inputs[0]
        left = [node.op for node in project.view("edge").ops if node.delegate is None]
        return left + ["delegate"] * len(result.delegates), errors[last].so_far_db


def cells(outcome: Outcome | str, listed: bool) -> str:
    if isinstance(outcome, str):
        return outcome
    left = Counter(name for name in outcome[0] if "getitem" not in name)
    delegates = sum(left.pop(name) for name in list(left) if "delegate" in name)
    if listed:
        print(dict(left.most_common()))
    return f"{delegates}, {left.total()}, {outcome[1]:.1f} dB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=MODELS)
    parser.add_argument("--npu", action="append", choices=TARGETS)
    parser.add_argument("--scheme", action="append", choices=["int8", "a16w8"])
    parser.add_argument("--keep", type=Path, help="keep the vendors' results here, for a later run")
    parser.add_argument("--ops", action="store_true", help="list the ops that are left")
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    scratch = tempfile.TemporaryDirectory()
    print("| Model | NPU | The vendor's flow | hetq |")
    print("|---|---|--:|--:|")
    for name in given.names:
        module, example = getattr(models, name)()
        program = torch.export.export(module, example)
        data = models.samples(name, 8), models.samples(name, 2, seed=1)
        for npu in given.npu or TARGETS:
            for scheme in given.scheme or ["int8", "a16w8"]:
                kept = Path(given.keep or scratch.name, f"{name}-{npu}-{scheme}.json")
                if not kept.exists():
                    kept.write_text(json.dumps(theirs(npu, scheme, module, program, data)))
                both = json.loads(kept.read_text()), ours(npu, scheme, program, data)
                row = " | ".join(cells(each, given.ops) for each in both)
                print(f"| {name} | {npu}, {scheme} | {row} |", flush=True)


if __name__ == "__main__":
    main()
