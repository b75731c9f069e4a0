"""A backend with a bug: it raises on any graph that holds a softmax."""

from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

from hetq.backends.xnnpack import Xnnpack


class Brittle(Xnnpack):
    name = "brittle"
    title = "Brittle"

    def partitioner(self):
        return _Partitioner()


class _Partitioner(XnnpackPartitioner):
    def partition(self, program):
        if any("softmax" in str(node.target) for node in program.graph.nodes):
            raise RuntimeError("<b>softmax</b> broke the compiler")
        return super().partition(program)
