"""The names of the tensors that stand for a quantised weight. `key` is the name that it would have if it were dense."""

import re
from collections.abc import Collection

# What only says how to round activations or the KV cache, which we do in our own way or not at all.
_IDLE = re.compile(
    r"[._]((input|output|activation|prob|kv|[qkv])_(global_)?(scale|zero_point)(_ub)?|qscale_act"
    r"|[kv]_proj\.[kv]_bias|(input|output|bmm)_quantizer\._amax)$"
)


def is_idle(key: str) -> bool:
    return bool(_IDLE.search(key))


def dense_key(stored: str) -> str:
    """The key, from the name of a weight's data. Any other name stays."""
    return re.sub(r"(?<=\.)q(?=weight$)|(?<=weight)_packed$|(?<=_proj)_(packed|blocks)$", "", stored)


def parts_of(key: str, stored: Collection[str]) -> dict[str, str]:
    """Those that are stored, by their role."""
    stem = key.removesuffix("weight") if key.endswith(".weight") else key + "_"
    spellings = {
        "data": (stem + "qweight", key + "_packed", key + "_blocks", key),
        "scales": (
            *(key + suffix for suffix in ("_scale_inv", "_scale", "_scales")),
            *(stem + name for name in ("weight_scale", "scales", "scale", "qscale_weight")),
        ),
        "zeros": (key + "_zero_point", stem + "qzeros"),
        "global": (key + "_global_scale", stem + "weight_scale_2"),
        "inputs": (stem + "pre_quant_scale",),
        "order": (key + "_g_idx", stem + "g_idx"),
        "shape": (key + "_shape",),
    }
    return {role: name for role, names in spellings.items() for name in reversed(names) if name in stored}
