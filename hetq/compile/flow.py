"""A quantized region through its backend's own flow, to an Edge program with delegates."""

from executorch.exir import EdgeProgramManager, to_edge_transform_and_lower
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram

from hetq.backends import Backend
from hetq.upstream.private_names import unverified


def delegated(
    program: ExportedProgram, backend: Backend, partitioner: Partitioner | None
) -> EdgeProgramManager:
    """`lower_by_flow` in an exported script takes the same steps."""
    with backend.context():
        program = backend.before_edge(program)
        edge = to_edge_transform_and_lower(
            program,
            transform_passes=backend.edge_passes(program),
            partitioner=[partitioner] if partitioner else None,
            # The verifier stops at the first op outside core ATen; hetq later names them all.
            compile_config=backend.compile_config() or unverified(),
        )
        backend.after_lowering(edge.exported_program())
    return edge
