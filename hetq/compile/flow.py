"""A quantized region through its backend's own flow, to an Edge program with delegates."""

from executorch.exir import EdgeProgramManager, to_edge_transform_and_lower
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from hetq.backends import Backend
from hetq.upstream.private_names import unverified

_PREFIXES = {InputKind.PARAMETER: "p_", InputKind.BUFFER: "b_"}


def delegated(
    program: ExportedProgram, backend: Backend, partitioner: Partitioner | None
) -> EdgeProgramManager:
    """`lower_by_flow` in an exported script takes the same steps."""
    if backend.own_steps():
        name_weights_as_tracing_does(program)
    with backend.context():
        program = backend.before_edge(program)
        edge = to_edge_transform_and_lower(
            {backend.method: program},
            transform_passes=backend.edge_passes(program),
            partitioner=[partitioner] if partitioner else None,
            # The verifier stops at the first op outside core ATen; hetq later names them all.
            compile_config=backend.compile_config() or unverified(),
        )
        backend.after_lowering(edge.exported_program(backend.method))
    return edge


def name_weights_as_tracing_does(program: ExportedProgram) -> None:
    """Edge passes may look a weight up in the ATen program, by its name in the traced one."""
    signature = program.graph_signature
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, signature.input_specs, strict=True):
        if prefix := _PREFIXES.get(spec.kind):
            name = f"{prefix}{spec.target}"
            for output in signature.output_specs:
                if output.arg.name == node.name:
                    output.arg.name = name
            node.name = node.target = spec.arg.name = name
    program.graph_module.recompile()
