"""Checks of shapes, dtypes and devices. They run on every call, so they build no message unless they fail."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moe_layer.config import MAX_EXPERTS, Activation, RouterConfig
from moe_layer.errors import InputError
from moe_layer.formats import Projection
from moe_layer.formats.base import scales_of
from moe_layer.weights import PROJECTIONS, ExpertWeights, RouterWeights, SharedWeights

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)
MAX_ROWS = 2**31 - 1


def _mismatch(
    name: str, value: object, shape: Sequence[int | str], dtypes: Sequence[torch.dtype], device: torch.device | None
) -> InputError:
    """The error for a tensor that has failed a check."""
    if not isinstance(value, Tensor):
        return InputError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dtype not in dtypes:
        return InputError(f"{name} is {value.dtype}, but must be {' or '.join(map(str, dict.fromkeys(dtypes)))}")
    if device is not None and value.device != device:
        return InputError(f"{name} is on {value.device}, but the input is on {device}; move them to one device")
    return InputError(f"{name} has shape {list(value.shape)}, but must be [{', '.join(map(str, shape))}]")


def sizes(
    name: str, value: Tensor, axes: Sequence[str], dtypes: Sequence[torch.dtype], device: torch.device | None = None
) -> torch.Size:
    """The shape of a tensor that may have any size along `axes`."""
    if isinstance(value, Tensor) and value.dtype in dtypes and (device is None or value.device == device):
        shape = value.shape
        if len(shape) == len(axes):
            return shape
    raise _mismatch(name, value, axes, dtypes, device)


def tensor(name: str, value: object, shape: Sequence[int], dtypes: Sequence[torch.dtype], device: torch.device) -> None:
    """A tensor whose shape follows from the other arguments."""
    if not (isinstance(value, Tensor) and value.dtype in dtypes and value.shape == shape and value.device == device):
        raise _mismatch(name, value, shape, dtypes, device)


def num_experts(count: int) -> None:
    if type(count) not in (int, torch.SymInt) or not 1 <= count <= MAX_EXPERTS:
        raise InputError(f"the number of experts must be an int from 1 to {MAX_EXPERTS}, not {count!r}")


def slots(tokens: int, top_k: int) -> None:
    if top_k < 1:
        raise InputError("each token needs at least one slot, but k is 0")
    if tokens * top_k > MAX_ROWS:
        raise InputError(f"{tokens} tokens with {top_k} slots each exceed {MAX_ROWS} rows; split the batch")


def tokens(x: Tensor, weight: Tensor) -> Tensor:
    """x [..., H] as [T, H]. Under autocast, it takes the dtype of the weights that it is about to meet."""
    if not isinstance(x, Tensor) or (dtype := x.dtype) not in FLOATS or (rank := x.dim()) == 0:
        raise _mismatch("x", x, ("...", "H"), FLOATS, None)
    if dtype is not weight.dtype and weight.dtype in FLOATS and torch.is_autocast_enabled(x.device.type):
        x = x.to(weight.dtype)
    if rank == 2:
        return x
    return x.flatten(0, -2) if rank > 2 else x[None]


def expert_tokens(x: Tensor, down: Projection) -> Tensor:
    """`tokens` for routed experts. Packed ones without biases take any dtype, and autocast's in place of fp32."""
    if down.format is None or down.bias is not None:
        return tokens(x, down.weight if down.bias is None else down.bias)
    x = tokens(x, down.weight)
    narrows = x.dtype is torch.float32 and torch.is_autocast_enabled(x.device.type)
    return x.to(torch.get_autocast_dtype(x.device.type)) if narrows else x


def _first_weight(x: Tensor, name: str, weight: Tensor, axes: str, dtypes: Sequence[torch.dtype]) -> torch.Size:
    """The shape of the weight that sets a part's sizes. When it and x disagree, either may be the wrong one."""
    shape = sizes(name, weight, axes, FLOATS if dtypes[0] in FLOATS else dtypes, x.device)
    if weight.dtype not in dtypes:
        raise InputError(f"x is {x.dtype}, but {name} is {weight.dtype}; convert one of them with .to()")
    hidden = shape[axes.index("H")]
    if hidden != x.shape[1]:
        raise InputError(f"x has a hidden size of {x.shape[1]}, but {name} {list(shape)} needs {hidden}")
    if 0 in shape:
        raise InputError(f"{name} {list(shape)} is empty")
    return shape


def routing(config: RouterConfig, count: int, experts: int, bias: Tensor | None, device: torch.device) -> Tensor | None:
    """Check a rule against `count` tokens and its selection bias, and return that bias in fp32."""
    if not isinstance(config, RouterConfig):
        raise InputError(f"the router's config must be a RouterConfig, not {type(config).__name__}")
    config.check_experts(experts)
    slots(count, config.top_k)
    if bias is None:
        if config.selection_bias:
            raise InputError("the RouterConfig has selection_bias=True, but no selection_bias was given")
        return None
    if not config.selection_bias:
        raise InputError("a selection_bias was given, but the RouterConfig has selection_bias=False")
    tensor("selection_bias", bias, (experts,), FLOATS, device)
    return bias.float().contiguous()


def router(x: Tensor, weights: RouterWeights, config: RouterConfig) -> RouterWeights:
    """Check a router, and return its weights with the selection bias in fp32."""
    weight, bias, selection_bias = weights
    experts, _ = _first_weight(x, "router.weight", weight, "EH", (x.dtype, torch.float32))
    widened = routing(config, x.shape[0], experts, selection_bias, x.device)
    if bias is not None:
        tensor("router.bias", bias, (experts,), (x.dtype, weight.dtype), x.device)
    elif config.bias:
        raise InputError("the RouterConfig has bias=True, but no router.bias was given")
    return weights if widened is selection_bias else RouterWeights(weight, bias, widened)


def projection(x: Tensor, name: str, given: Projection, shape: tuple[int, int, int]) -> None:
    """`shape` is its own when dense."""
    (count, rows, depth), format, device = shape, given.format, x.device
    if format is None:
        tensor(name, given.weight, shape, (x.dtype,), device)
    else:
        tensor(name, given.weight, (count, rows, depth // format.values_per_byte), (format.data_dtype,), device)
        for plane, dtypes in format.planes.items():
            planes = (count, *format.plane_shape(plane, rows, depth, given.halves))
            tensor(f"{name}_{plane}", getattr(given, plane), planes, dtypes, device)
    if given.bias is not None:
        tensor(name + "_bias", given.bias, (count, rows), (x.dtype,), device)


def low_ranks(x: Tensor, weights: ExpertWeights) -> None:
    """An adapter's factors, which lie beside x even if the experts are cached."""
    for name, given in zip(PROJECTIONS, weights, strict=True):
        if given.low_rank is not None:
            (count, rows, depth), (a, b, _, interleaved) = given.shape, given.low_rank
            rank = sizes(f"the adapter's A of {name}", a, ("E", "rank", "depth"), FLOATS, x.device)[1]
            tensor(f"the adapter's A of {name}", a, (count, rank, depth), FLOATS, x.device)
            tensor(f"the adapter's B of {name}", b, (count, rows, rank), FLOATS, x.device)
            if not given.interleaved <= interleaved < given.halves:
                raise InputError(f"the adapter's B of {name} does not order its gate and up rows as the weight can")


def experts(x: Tensor, weights: ExpertWeights, activation: Activation) -> int:
    """Check routed experts, and return how many there are."""
    (gate_up, down), format = weights, weights.down.format
    dtypes = (x.dtype,) if format is None else (format.data_dtype,)
    count, hidden, width = _first_weight(x, "experts.down_proj", down.weight, "EHI", dtypes)
    num_experts(count)
    if gate_up.halves != 1 + activation.gated or (gate_up.interleaved and (format is not None or not activation.gated)):
        raise InputError(
            f"gate and up halves need a gated activation, and interleaved ones dense weights: {activation}"
        )
    if format is not None:
        width *= format.values_per_byte
        format.check_widths(hidden, width)
    projection(x, "experts.gate_up_proj", gate_up, (count, gate_up.halves * width, hidden))
    projection(x, "experts.down_proj", down, (count, hidden, width))
    if gate_up.format != format or (format is not None and scales_of(gate_up).dtype != scales_of(down).dtype):
        raise InputError("experts.gate_up_proj and experts.down_proj differ in their format or their scales' dtype")
    return count


def shared(x: Tensor, weights: SharedWeights, activation: Activation) -> None:
    gate_up, down, up, gate = weights
    dtypes, device = (x.dtype,), x.device
    hidden, intermediate = _first_weight(x, "shared.down_proj", down, "HS", dtypes)
    if up is not None:
        if not activation.gated:
            raise InputError(f"separate gate and up weights need a gated activation, not {activation.name!r}")
        tensor("shared.up_proj", up, (intermediate, hidden), dtypes, device)
    width = 2 * intermediate if activation.gated and up is None else intermediate
    tensor("shared.gate_up_proj", gate_up, (width, hidden), dtypes, device)
    if gate is not None:
        tensor("shared.gate", gate, (1, hidden), dtypes, device)


def as_int32(index: Tensor) -> Tensor:
    """Row numbers as int32. One that is out of range stays so, and does not wrap around onto a real row."""
    return index if index.dtype is torch.int32 else index.clamp(-1, MAX_ROWS).int()


def slot_weights(weights: Tensor, shape: Sequence[int], x: Tensor) -> Tensor:
    """Check the routing weights, and return them in a dtype that x's backend reads."""
    tensor("weights", weights, shape, FLOATS, x.device)
    return weights.float() if weights.dtype is torch.float64 and x.dtype is not torch.float64 else weights
