"""In place of Inductor, which has no back end for the stand-in GPU: traced graphs that keep the
rules of CUDA graphs.

A graph is recorded for each set of sizes, and the host may not wait within one. What it returns,
gradients too, is overwritten when the next step begins.
"""

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import compile_fx


class Graphs:
    def __init__(self, monkeypatch):
        self.recordings, self._results = set(), []
        monkeypatch.setattr(compile_fx, "compile_fx", self._compile)
        monkeypatch.setattr(torch.compiler, "cudagraph_mark_step_begin", self._overwrite)

    def _compile(self, graph, inputs, config_patches):
        is_captured = config_patches.get("triton.cudagraphs")
        compiler = self._captured if is_captured else lambda graph, _: make_boxed_func(graph)
        return aot_autograd(fw_compiler=compiler, keep_inference_input_mutations=True)(
            graph, inputs
        )

    def _captured(self, graph, _examples):
        def replay(*inputs):
            tensors = [each for each in inputs if torch.is_tensor(each)]
            self.recordings.add((graph, *(each.shape for each in tensors)))
            torch.ops.stand_in.set_capturing(True)
            try:
                outputs = graph(*inputs)
            finally:
                torch.ops.stand_in.set_capturing(False)
            given = {each.untyped_storage()._cdata for each in tensors}
            for each in filter(torch.is_tensor, outputs):
                if each.is_floating_point() and each.untyped_storage()._cdata not in given:
                    self._results.append(each.data)
            # Inductor's views do not know their base.
            return [each.data if torch.is_tensor(each) else each for each in outputs]

        return make_boxed_func(replay)

    def _overwrite(self):
        while self._results:
            self._results.pop().fill_(torch.nan)
