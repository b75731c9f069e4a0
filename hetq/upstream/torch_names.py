"""What hetq needs of torch that has no public name. It imports nothing but torch."""

from importlib import import_module
from typing import Any

from torch._export.verifier import TrainingIRVerifier as TrainingIRVerifier
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch._subclasses import FakeTensorMode as FakeTensorMode
from torch.utils import _pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

pytree = _pytree
is_tensor_subclass = is_traceable_wrapper_subclass


def aten_op(target: Any) -> Any:
    """The operator that an Edge operator stands for. Any other is itself."""
    return target._op if hasattr(target, "to_out_variant") else target


def schema_of(target: Any) -> Any:
    """None for a plain Python function."""
    return getattr(aten_op(target), "_schema", None)


def missing_out_variant(target: Any) -> tuple[str, str] | None:
    """Its name and its schema, if no overload of the operator writes to `out` arguments."""
    from torchgen.model import FunctionSchema
    from torchgen.native_function_generation import functional_to_out_signature

    packet = target.overloadpacket
    schemas = (getattr(packet, name)._schema for name in packet.overloads())
    if any(argument.is_out for schema in schemas for argument in schema.arguments):
        return None
    functional = FunctionSchema.parse(str(target._schema).partition("::")[2])
    name, bracket, rest = str(functional_to_out_signature(functional)).partition("(")
    return f"{target.namespace}::{name}", bracket + rest


def edge_ops() -> Any:
    return import_module("executorch.exir.dialects._ops").ops.edge
