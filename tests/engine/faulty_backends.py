"""XNNPACK, but for what it does on meeting a sigmoid."""

import os
import time
from contextlib import nullcontext
from pathlib import Path

from hetq.backends import Backend, BackendOptions
from hetq.upstream.patching import wrapped


class Faulty(Backend):
    title = "Faulty"
    schemes = {"none": "Float"}
    runs_on = "runtime"
    takes_float = True

    def quantizer(self):
        return None

    def partitioner(self):
        import torch
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

        backend = self

        class Partitioner(XnnpackPartitioner):
            def transform_for_pre_decomposition(self, program):
                for node in program.graph.nodes:
                    if node.target == torch.ops.aten.sigmoid.default:
                        backend.misbehave()
                return program

        return Partitioner()

    def misbehave(self):
        pass


class Raises(Faulty):
    name = "raises"

    def misbehave(self):
        raise ValueError("no table for this curve")


class Aborts(Faulty):
    name = "aborts"

    def misbehave(self):
        print("table overflow", flush=True)
        os.abort()


class Hangs(Faulty):
    name = "hangs"

    def misbehave(self):
        time.sleep(600)


class Corrupts(Faulty):
    name = "corrupts"

    def partitioner(self):
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
        from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend
        from executorch.exir.dialects._ops import ops

        class TanhForSigmoid(XnnpackPartitioner):
            def partition(self, program):
                result = super().partition(program)
                original = XnnpackBackend.preprocess

                def preprocess(edge, specs):
                    for node in edge.graph.nodes:
                        if node.target == ops.edge.aten.sigmoid.default:
                            node.target = ops.edge.aten.tanh.default
                    XnnpackBackend.preprocess = staticmethod(original)
                    return original(edge, specs)

                XnnpackBackend.preprocess = staticmethod(preprocess)
                return result

        return TanhForSigmoid()


class NeedsSdk(Faulty):
    name = "needs-sdk"

    class Options(BackendOptions):
        sdk: str

    def misbehave(self):
        if not Path(self.options.sdk).exists():
            raise RuntimeError("the SDK is broken")


class MeetsAShortcut(Faulty):
    """It needs a graph's text, which a shortcut leaves out."""

    name = "meets-a-shortcut"

    def misbehave(self):
        import torch

        assert torch.fx.symbolic_trace(torch.nn.ReLU()).print_readable(print_output=False)


class BreaksHetq(Faulty):
    """It gives hetq a log that hetq's own code then trips over."""

    name = "breaks-hetq"

    def misbehave(self):
        self.log.rejections.append((None, ""))

    def logging_to(self, log):
        self.log = log
        return nullcontext()


class HasAStaleHook(Faulty):
    name = "has-a-stale-hook"

    def logging_to(self, log):
        return wrapped(os.path, "basename", lambda original, path, since_removed: path)
