"""ExecuTorch's own CPU kernels."""

from hetq.backends import Backend, Scheme


class Portable(Backend):
    name = "portable"
    title = "Portable kernels"
    schemes = {"none": Scheme("Float")}
    runs_on = "runtime"
    on_cpu = True
    note = "Runs nearly every op, slowly."
    takes_float = True

    def quantizer(self) -> None:
        return None

    def partitioner(self) -> None:
        return None
