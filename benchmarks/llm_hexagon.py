"""SmolLM2-135M with the MLPs of prefill on Hexagon's emulator, and decode on XNNPACK."""

from llm_judge import texts

import hetq

PLAN = {
    "device": {"profile": "snapdragon-8-gen-3"},
    "targets": {
        "npu": {"backend": "qnn", "quantization": "a16w8"},
        "cpu": {"backend": "xnnpack", "quantization": "int8-dynamic"},
    },
    "default": "cpu",
    "rules": [{"target": "npu", "methods": ["prefill"], "modules": ["model.layers.*.mlp"]}],
}
PROMPT = "Maria keeps bees on the roof of her house in Lisbon. Every summer she sells the"

if __name__ == "__main__":
    with hetq.open("llm:HuggingFaceTB/SmolLM2-135M-Instruct", [texts()[0][:2400]], PLAN) as project:
        result = project.verify(lambda step: print(step.stage, step.done, step.total, flush=True))
        for finding in result.findings:
            print(finding.severity, finding.message, finding.detail or "")
        on_npu = sum(delegate.target == "npu" for delegate in result.delegates)
        print(f"{on_npu} delegates on the NPU, {result.pte_bytes:,} bytes")
        print(result.accuracy.headline, result.accuracy.details, result.accuracy.source)
        print(project.generate(PROMPT, 24))
