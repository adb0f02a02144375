"""Our layer, on the harness's own tensors."""

from functools import partial
from typing import Any

from torch import Tensor

from moe_layer import MoEConfig, MoELayer, RouterConfig, quantize
from scripts.benchmark.harness import Forward, Layer


def over(config: MoEConfig, state: dict[str, Tensor], batch_invariant: bool = False) -> MoELayer:
    """A layer whose parameters are the given tensors, not copies."""
    dtype = state["experts.down_proj"].dtype
    module = MoELayer(config, device="meta", dtype=dtype, batch_invariant=batch_invariant)
    module.load_state_dict(state, assign=True)
    return module


def plain_config(hidden: int, intermediate: int, experts: int, top_k: int) -> MoEConfig:
    router = RouterConfig(top_k=top_k)
    return MoEConfig(hidden_size=hidden, intermediate_size=intermediate, num_experts=experts, router=router)


def tensors(layer: Layer) -> dict[str, Tensor]:
    return {"router.weight": layer.router, "experts.gate_up_proj": layer.gate_up, "experts.down_proj": layer.down}


def default(layer: Layer, tokens: int, batch_invariant: bool = False) -> MoELayer:
    experts, hidden, intermediate = layer.down.shape
    return over(plain_config(hidden, intermediate, experts, layer.top_k), tensors(layer), batch_invariant)


def invariant(layer: Layer, tokens: int) -> Forward:
    return default(layer, tokens, batch_invariant=True)


def packed(format: str, layer: Layer, tokens: int, fp8_activations: bool = False) -> Any:
    """A format has one layer, so `fp8_activations` holds only until the next call for that format."""
    if format not in layer.quantized:
        layer.quantized[format] = quantize(default(layer, tokens), format)
    module: Any = layer.quantized[format]
    module.fp8_activations = fp8_activations
    return module


fp8_block, int8, int4, mxfp4, nvfp4 = (partial(packed, f) for f in ("fp8_block", "int8", "int4", "mxfp4", "nvfp4"))
int4_a8, mxfp4_a8, nvfp4_a8 = (partial(packed, f, fp8_activations=True) for f in ("int4", "mxfp4", "nvfp4"))
