"""A backend of the user's own, whose compiler fails on a sigmoid and does not say where."""

import os
import sys

import torch
from executorch.exir import to_edge
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from nets import SAMPLES, write


class Model(torch.nn.Module):
    def forward(self, x):
        x = (x + 1).tanh()
        x = x.sigmoid()  # brittle-sigmoid
        return (x * x).cos()


class BrittleBackend(BackendDetails):
    @staticmethod
    def preprocess(program, specs):
        if "sigmoid" in str(program.graph):
            if sys.argv[1:] == ["abort"]:
                os.abort()
            raise RuntimeError("internal compiler error")
        return PreprocessResult(b"code")


class TakesAll(Partitioner):
    def partition(self, program):
        for node in program.graph.nodes:
            if node.op == "call_function":
                node.meta["delegation_tag"] = "all"
        return PartitionResult(program, {"all": DelegationSpec("BrittleBackend", [])})


edge = to_edge(torch.export.export(Model(), SAMPLES[0]))
write(edge.to_backend(TakesAll()))  # brittle-lowering
