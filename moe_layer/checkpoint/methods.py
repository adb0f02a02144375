"""What a checkpoint's config says of its quantisation that the tensors cannot. What we cannot decode is refused."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from moe_layer.checkpoint.source import Source, read_json
from moe_layer.errors import UnsupportedError

Table = dict[str, Any]
# Where quantisers leave their settings if not in config.json, and the method that each file stands for.
_BESIDE = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": None,
}
_ROTATIONS = ("transform_config", "rotation", "rotation_config", "hadamard_config", "spinquant_config")
_COMPRESSED = (
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized", "mxfp4-pack-quantized",
    "nvfp4-pack-quantized", "mixed-precision", "dense",
)  # fmt: skip
# Whether AutoRound's packing stores one less than each zero point.
_AUTO_ROUND = {
    "auto_round:auto_gptq": 1, "auto_gptq": 1, "auto_round:gptq:exllamav2": 1, "gptq:exllamav2": 1, "auto_round": 0,
    "auto_round:gptqmodel": 0, "auto_round:exllamav2": 0, "auto_round:auto_awq": 0, "auto_round:llm_compressor": 0,
    "auto_round:fp8": 0, "auto_round:fp8_static": 0,
}  # fmt: skip


class Rule(NamedTuple):
    """One of the ways in which a config says that matrices are quantised. Which one it is, their tensors tell."""

    bits: int
    block: tuple[int, int]  # the rows and inputs that share a scale; 0 stands for all
    integers: bool = True
    symmetric: bool = True
    reordered: bool = False  # a group's inputs are not neighbours


class Method(NamedTuple):
    name: str
    rules: tuple[Rule, ...] = ()
    zero_offset: int = 0  # what GPTQ's zero points are stored less


def _setting(table: Table, key: str, *allowed: object, default: object = None) -> Any:
    value = default if table.get(key) is None else table[key]
    value = value.lower() if isinstance(value, str) else value
    if not any(type(value) is type(option) and value == option for option in allowed):
        raise UnsupportedError(f"{key} is {value!r}, and only {' or '.join(map(repr, allowed))} can be loaded")
    return value


def _block(size: object) -> tuple[int, int]:
    match size:
        case None | -1:
            return 1, 0
        case int() if size >= 0:
            return 1, size
        case [int(rows), int(depth)] if min(rows, depth) > 0:
            return rows, depth
    raise UnsupportedError(f"{size!r} is not the size of a group or a block")


def _tables(value: object) -> list[Table]:
    return [entry for entry in value.values() if isinstance(entry, dict)] if isinstance(value, dict) else []


def _fp8(table: Table) -> Method:
    size = table.get("weight_block_size")
    return Method("fp8", (Rule(8, _block(size), integers=False),) if size else ())


def _integer_rules(table: Table, overrides: str) -> tuple[Rule, ...]:
    """The rule of GPTQ, AWQ or AutoRound, and one for each of its overrides."""

    def rule(values: Table) -> Rule:
        kind = str(values.get("data_type", "int"))
        if re.search("mx_int|e5m3|_dq", kind):
            raise UnsupportedError(f"data_type is {kind!r}")
        bits = _setting(values, "bits", *range(1, 33), default=values.get("w_bit", 4))
        block = _block(values.get("group_size", values.get("q_group_size")))
        reordered = bool(values.get("desc_act") and not values.get("static_groups"))
        return Rule(bits, block, "int" in kind, _setting(values, "sym", True, False, default=True), reordered)

    return tuple(dict.fromkeys(rule(table | changes) for changes in ({}, *_tables(table.get(overrides)))))


def _gptq(table: Table) -> Method:
    _setting(table, "is_marlin_format", False, default=False)
    version = _setting(table, "checkpoint_format", "gptq", "gptq_v2", default=table.get("format") or "gptq")
    return Method("gptq", _integer_rules(table, "dynamic"), int(version == "gptq"))


def _awq(table: Table) -> Method:
    for key in ("version", "format", "checkpoint_format"):
        _setting(table, key, "gemm", None)
    symmetric = not _setting(table, "zero_point", True, False, default=True)
    return Method(
        "awq", _integer_rules(table | {"sym": symmetric}, "dynamic" if "dynamic" in table else "extra_config")
    )


def _auto_round(table: Table) -> Method:
    packing = _setting(table, "packing_format", *_AUTO_ROUND, default=table.get("backend"))
    return Method("auto-round", _integer_rules(table, "extra_config"), _AUTO_ROUND[packing])


def _compressed_tensors(table: Table) -> Method:
    if isinstance(sparsity := table.get("sparsity_config"), dict) and sparsity.get("format", "dense") != "dense":
        raise UnsupportedError(f"its sparsity_config has the format {sparsity['format']!r}")
    rules = []
    for group in _tables(table.get("config_groups")):
        _setting(group, "format", *_COMPRESSED, default=table.get("format") or "dense")
        if isinstance(weights := group.get("weights"), dict):
            bits, block = _setting(weights, "num_bits", *range(1, 9)), weights.get("block_structure")
            integers = _setting(weights, "type", "int", "float", default="int") == "int"
            symmetric = _setting(weights, "symmetric", True, False, default=True)
            reordered = weights.get("actorder") in (True, "group", "dynamic")
            rules.append(Rule(bits, _block(block or weights.get("group_size")), integers, symmetric, reordered))
    return Method("compressed-tensors", tuple(rules))


def _modelopt(table: Table) -> Method:
    table = table["quantization"] if isinstance(table.get("quantization"), dict) else table
    layers = [table, *_tables(table.get("quantized_layers"))]
    if any(layer.get("has_zero_point") for layer in layers):
        raise UnsupportedError("has_zero_point is set")
    blocks = dict.fromkeys(_block(layer["group_size"]) for layer in layers if layer.get("group_size"))
    return Method("modelopt", tuple(Rule(4, block) for block in blocks))


_METHODS: dict[str, Callable[[Table], Method]] = {
    **dict.fromkeys(("fp8", "mxfp8", "fbgemm_fp8", "mxfp4"), _fp8),
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mixed"), _modelopt),
    **dict.fromkeys(("auto-round", "auto_round", "intel/auto-round"), _auto_round),
    **dict.fromkeys(("compressed-tensors", "compressed_tensors"), _compressed_tensors),
    "gptq": _gptq,
    "awq": _awq,
}


def _declaration(source: Source) -> Table | None:
    config = read_json(source.config_file)
    if isinstance(mlx := config.get("quantization"), dict) and "bits" in mlx:
        return {"quant_method": "MLX"}
    for part in (config, *_tables(config)):
        if table := part.get("quantization_config") or part.get("compression_config"):
            return table if isinstance(table, dict) else {"quant_method": table}
    for name, method in _BESIDE.items():
        if path := source.find(name):
            return {"quant_method": method} | read_json(path)
    return None


def method_of(source: Source) -> Method | None:
    """None for a checkpoint that is not quantised."""
    if (table := _declaration(source)) is None:
        return None
    unnamed = "modelopt" if "quant_algo" in table else "bitsandbytes" if "load_in_8bit" in table else None
    name = str(table.get("quant_method") or unnamed)
    try:
        if name.lower() not in _METHODS:
            raise UnsupportedError("that cannot be decoded. Load the model that it was made from, with `format`")
        if key := next(filter(table.get, _ROTATIONS), None):
            raise UnsupportedError(f"its weights are rotated ({key}), and rotations are not applied")
        if table.get("adapter"):
            raise UnsupportedError("it needs an adapter, which is not applied")
        return _METHODS[name.lower()](table)
    except UnsupportedError as reason:
        raise UnsupportedError(f"{source} is quantised with {name}, but {reason}.") from None
