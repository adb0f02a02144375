"""The table of quantiser by format in docs/formats.md. To write it:

UPDATE_DOCS=1 pytest tests/formats/test_quantiser_table.py
"""

import os
import re
from pathlib import Path

import pytest

from moe_layer.formats import FORMATS

pytest.importorskip("transformers")
from tests.formats.writers import WRITERS

# The table's rows: a quantiser, and its writers by what they write.
QUANTISERS = {
    "transformers, DeepSeek, Qwen, MiniMax (`fp8`)": {
        "FP8 in blocks of 128": "block fp8", "FP8 by matrix": "tensor fp8", "FP4": "deepseek-v4",
        "MXFP8": "mxfp8", "FP8 in smaller blocks": "fp8 in blocks of 64",
    },
    "gpt-oss (`mxfp4`)": {"MXFP4": "gpt-oss"},
    "llm-compressor, Kimi (`compressed-tensors`)": {
        "FP8 by block": "compressed block fp8", "by row": "compressed row fp8", "by matrix": "compressed tensor fp8",
        "W4A16": "w4a16", "with zero points": "w4a16 zero points", "W4A16 by row": "w4a16 by row", "W4AFP8": "w4afp8",
        "W8A16": "w8a16", "W8A8": "w8a8", "MXFP4": "compressed mxfp4", "NVFP4": "compressed nvfp4",
        "groups of 16": "w4a16 in groups of 16", "8 bits with zero points": "w8a16 zero points",
        "other widths": "w6a16",
    },
    "GPTQModel, AutoGPTQ (`gptq`)": {
        "4 bits": "gptq", "with zero points": "gptq zero points", "`gptq_v2`": "gptq v2", "`dynamic`": "gptq dynamic",
        "8 bits": "gptq 8 bits", "4 beside 8 bits": "gptq 4 and 8 bits", "2 bits": "gptq 2 bits",
        "3 bits": "gptq 3 bits", "act-order": "gptq act-order", "one expert dense": "gptq dense expert",
    },
    "AutoAWQ (`awq`)": {"GEMM": "awq", "symmetric": "awq symmetric"},
    "AutoRound (`auto-round`)": {
        "GPTQ's packing": "auto-round", "AWQ's": "auto-round awq", "its own": "auto-round zero points",
    },
    "ModelOpt (`modelopt`)": {
        "FP8 by matrix": "modelopt fp8", "by block": "modelopt block fp8", "NVFP4": "modelopt nvfp4",
        "INT4": "modelopt int4", "with a `pre_quant_scale`": "modelopt awq",
    },
}  # fmt: skip


def test_the_table_in_the_docs_is_true():
    """test_checkpoints.py holds each writer to the format that WRITERS gives it."""
    columns = [*FORMATS, "Expanded"]
    lines = [
        f"| Quantiser (`quant_method`) | {' | '.join(f'`{name}`' for name in FORMATS)} | Expanded |",
        "|---" * 7 + "|",
    ]
    for quantiser, writers in QUANTISERS.items():
        loads_as = {label: getattr(WRITERS[writer][1], "name", "Expanded") for label, writer in writers.items()}
        cells = (", ".join(label for label in writers if loads_as[label] == column) for column in columns)
        lines.append(f"| {quantiser} | {' | '.join(cells)} |")
    docs, made = Path(__file__).parents[2] / "docs" / "formats.md", "\n".join(lines) + "\n"
    text = docs.read_text(encoding="utf-8")
    table = re.search(r"<!-- table of quantisers -->\n(.*?)<!-- end of table -->", text, re.S)
    if os.environ.get("UPDATE_DOCS") == "1":
        docs.write_text(text[: table.start(1)] + made + text[table.end(1) :], encoding="utf-8")
    else:
        assert table[1] == made
