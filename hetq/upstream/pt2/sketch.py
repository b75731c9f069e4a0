"""A `Program` from the JSON of a `.pt2`, without torch: enough to describe, but not to run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from hetq.ir import ops
from hetq.ir.program import Program, Ref, Spec, Step, Symbol, Weight
from hetq.ir.provenance import scope_of, source_of
from hetq.ir.qparams import Numbers, qparams_of
from hetq.upstream.pt2.constants import DTYPES, LAYOUTS, MEMORY_FORMATS
from hetq.upstream.pt2.trust import attribute_path, operator_name
from hetq.upstream.pt2.walk import (
    PLAIN_LITERALS,
    STATE,
    Call,
    Json,
    Walk,
    module_stack,
    written_path,
)

if TYPE_CHECKING:
    from hetq.upstream.pt2.sizes import Sizes


def sketch_program(saved: Json, numbers: Numbers) -> Program:
    """The program that `SourceModel` shows. `numbers` is asked only for q/dq nodes' tensors."""
    module = saved["graph_module"]
    inputs = [next(iter(spec.items())) for spec in module["signature"]["input_specs"]]
    outputs = [next(iter(spec.items())) for spec in module["signature"]["output_specs"]]
    written = [written_path(spec) for kind, spec in outputs if kind.endswith("_mutation")]
    # A buffer that the model writes to is an input.
    paths = {
        spec["arg"]["name"]: attribute_path(spec[STATE[kind]])
        for kind, spec in inputs
        if kind in STATE and spec[STATE[kind]] not in written
    }
    names = [spec.get("name", "") for _, spec in inputs]
    types = _Types()
    program = _Sketcher(module["graph"], types, numbers, paths).program(names)
    return replace(
        program,
        outputs=program.outputs[len(written) :],
        symbols=types.symbols(saved["range_constraints"]),
    )


class _Types:
    """The types of tensors. No picture shows the values of scalars, so they are not read."""

    def __init__(self) -> None:
        self._examples: dict[Any, int] = {}

    def tensor(self, meta: Json) -> Spec:
        shape = [size["as_int"] if "as_int" in size else self._size(size) for size in meta["sizes"]]
        # torch would refuse such a tensor, and its size in bytes could take minutes to work out.
        if math.prod(float(size) for size in shape if isinstance(size, int) and size) >= 2**63:
            raise ValueError("a shape is too large")
        dtype: Any = DTYPES[meta["dtype"]]
        return Spec(dtype, tuple(shape))

    def integer(self, entry: Json) -> None:
        return None

    real = boolean = integer

    def symbols(self, ranges: Json) -> dict[Any, Symbol]:
        return {
            symbol: Symbol(limits["min_val"], limits["max_val"], example)
            for symbol, example in self._examples.items()
            if (limits := ranges.get(str(symbol)))
        }

    def _size(self, entry: Json) -> Any:
        expression, _ = self._sizes.read(entry["as_expr"])
        return int(expression) if expression.is_Integer else expression

    @cached_property
    def _sizes(self) -> "Sizes":
        # sympy takes longer to import than a static model takes to draw.
        from hetq.upstream.pt2.sizes import STAND_INS, Sizes

        return Sizes(STAND_INS, on_example=self._examples.__setitem__)


@dataclass(frozen=True, eq=False)
class _Body:
    saved: Json


class _Sketcher(Walk):
    literals = {
        **PLAIN_LITERALS,
        "as_scalar_type": DTYPES.__getitem__,
        "as_layout": LAYOUTS.__getitem__,
        "as_memory_format": MEMORY_FORMATS.__getitem__,
        "as_device": lambda _: "cpu",
        "as_operator": operator_name,
    }

    def __init__(
        self,
        saved: Json,
        types: _Types,
        numbers: Numbers,
        paths: Mapping[str, str] = {},
        owner: str | None = None,
    ) -> None:
        """`paths` are those of the inputs that are weights. `owner` is the op that runs a body."""
        super().__init__(saved, types)
        self._types, self._numbers, self._paths, self._owner = types, numbers, paths, owner
        self._inputs: dict[str, Any] = {}
        self._calls: list[Call] = []
        self._results: dict[str, Any] = {}
        self._bodies: dict[_Body, Program] = {}

    def program(self, input_names: list[str] | None = None) -> Program:
        results = self.walk(input_names)
        outputs = results if isinstance(results, tuple) else (results,)
        return Program(self._inputs, tuple(map(self._step, self._calls)), outputs)

    def add_input(self, name: str, value: Any) -> Weight | Ref:
        if path := self._paths.get(name):
            return Weight(path, path, value)
        self._inputs[name] = value
        return Ref(name)

    def add_body(self, name: str, saved: Json) -> _Body:
        return _Body(saved)

    def add_call(self, call: Call) -> Ref:
        self._calls.append(call)
        return Ref(call.name)

    def set_value(self, node: Ref, value: Any) -> None:
        self._results[node.name] = value

    def _step(self, call: Call) -> Step:
        origin = self._owner or call.name
        step = Step(
            call.name,
            operator_name(call.target),
            call.args,
            call.kwargs,
            self._results[call.name],
            origin,
            scope_of(tuple(module_stack(call.metadata).items())),
            source_of(call.metadata.get("stack_trace") or ""),
            parameters=call.parameters,
        )
        if step.op.startswith("higher_order."):
            return step.mapped(_Body, lambda body: self._body(body, origin))
        if step.base in ops.QDQ:
            return replace(step, qparams=qparams_of(step, self._numbers))
        return step

    def _body(self, body: _Body, owner: str) -> Program:
        if body not in self._bodies:
            sketcher = _Sketcher(body.saved, self._types, self._numbers, owner=owner)
            self._bodies[body] = sketcher.program()
        return self._bodies[body]
