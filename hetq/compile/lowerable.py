"""What is derived once from a model, whatever the data and the plan."""

from hetq.calibrate.guards import Guards, float_ops
from hetq.ir.float_model import FloatModel, SourceModel
from hetq.ir.stored import StoredModel
from hetq.lazy import once
from hetq.partition.probes import Probes


class LowerableModel:
    def __init__(self, source: SourceModel) -> None:
        self.model: FloatModel = source.functional()
        self.contents = source.contents

    @once
    def stored(self) -> StoredModel:
        return StoredModel.write(self.model, self.contents)

    @once
    def probes(self) -> Probes:
        return Probes(self.model)

    @once
    def static_guards(self) -> Guards:
        return float_ops(self.model, self.contents, {})
