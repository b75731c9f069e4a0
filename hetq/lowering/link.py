"""An Edge program to the bytes of a `.pte`. This runs in a worker."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from executorch.exir.lowered_backend_module import LoweredBackendModule
from executorch.exir.verification.verifier import EXIREdgeDialectVerifier
from torch import fx
from torch.utils import _pytree as pytree

import hetq.lowering.runtime  # noqa: F401  (the emitter needs the quantized kernels' out variants)
from hetq.backends import DelegateCode
from hetq.ir.materialize import Materializer
from hetq.ir.program import Compiled, Program, Weight
from hetq.ir.tensors import Contents


class _Outputs:
    """Stands in for a delegate's original program, which the emitter runs only to learn shapes."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make
        self.graph = fx.Graph()
        self.graph.output((None,) * len(make()))

    def module(self) -> Callable[..., Any]:
        return lambda *inputs: self._make()


def emit(
    edge: Program,
    contents: Contents,
    state: Mapping[str, Weight] = {},
    writes: Sequence[str] = (),
    trees: tuple[str, str] | None = None,
) -> bytes:
    def delegate(compiled: Compiled, outputs: Callable[[], Any]) -> LoweredBackendModule:
        code: DelegateCode = contents[compiled.key]
        return LoweredBackendModule(
            _Outputs(outputs),
            code.backend_id,
            code.processed,
            list(code.compile_specs),
            code.named_data,
            list(code.scratch_specs),
        )

    config = EdgeCompileConfig(_check_ir_validity=False)
    exported = Materializer(edge, contents, delegate).exported(
        state,
        writes,
        trees and (pytree.treespec_loads(trees[0]), pytree.treespec_loads(trees[1])),
        [EXIREdgeDialectVerifier(config, class_only=True)],
    )
    for node in exported.graph.find_nodes(op="placeholder"):
        if node.name in state:
            # Otherwise a mutable buffer starts as whatever the runtime's memory holds.
            node.meta["et_init_buffer"] = True
    return EdgeProgramManager(exported, compile_config=config).to_executorch().buffer
