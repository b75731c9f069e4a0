"""Qualcomm's own flow. Its libraries must be loaded, or on the search path."""

from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils import utils
from nets import SAMPLES, Unusual, quantized, write

module = quantized(Unusual(), QnnQuantizer(soc_model=QcomChipset.SM8550))
htp = utils.generate_htp_compiler_spec(use_fp16=False)
specs = utils.generate_qnn_executorch_compiler_spec(QcomChipset.SM8550, htp)
write(utils.to_edge_transform_and_lower_to_qnn(module, SAMPLES[0], specs))
