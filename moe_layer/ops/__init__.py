"""The stages of the layer as operators. Each checks its input, runs on CPU or CUDA, compiles and has a gradient.

ids, weights = route(logits, config)
offsets, slots, rows = dispatch(ids, num_experts)
outputs = grouped_gemm(x, weight, offsets, gather=slots // config.top_k)
y = combine(outputs, rows, weights)
"""

from moe_layer.ops.stages import Dispatch, combine, dispatch, grouped_gemm, route

__all__ = ["combine", "dispatch", "grouped_gemm", "route"]

Dispatch.__module__ = __name__  # so that a pickle names only public paths
