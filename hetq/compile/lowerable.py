"""What is derived once from a model, whatever the data and the plan."""

from hetq.calibrate.guards import Guards, float_ops
from hetq.ir.float_model import FloatModel
from hetq.ir.methods import apart
from hetq.ir.stored import StoredModel
from hetq.ir.tensors import Contents
from hetq.lazy import once
from hetq.partition.probes import Probes


class LowerableModel:
    def __init__(self, model: FloatModel, contents: Contents, of: "LowerableModel | None" = None):
        """`of` is another form of the same model, whose weights on disk it shares."""
        self.model, self.contents, self._of = model, contents, of

    @once
    def stored(self) -> StoredModel:
        if self._of:
            return StoredModel.of(self.model, self._of.stored.weights)
        stored = StoredModel.write(self.model, self.contents)
        if self.model.language:  # whose weights are large, and hetq's own to let go of
            for key, mapped in stored.weights.mapped(0, to_read=True).items():
                self.contents[key].data = mapped
        return stored

    @once
    def apart(self) -> "LowerableModel":
        return LowerableModel(apart(self.model), self.contents, self)

    @once
    def probes(self) -> Probes:
        return Probes(self.model)

    @once
    def static_guards(self) -> Guards:
        return float_ops(self.model, self.contents, {})
