"""How far each weight format moves a model's predictions: the figures of docs/formats.md.

    python -m scripts.format_quality [MODEL] [--device cuda] [--rows TEXT ...]

Every side is compared with the unquantised model in fp32, on the text of `moe-layer check`.
"""

import argparse
import gc

import torch
from torch import Tensor

from moe_layer import load_model
from moe_layer.cli.check import TEXT
from moe_layer.formats import Format, Fp8Block, Int4, Int8, Mxfp4, Nvfp4
from moe_layer.hf.accuracy import repeated_for_fp8
from moe_layer.hf.loading.model import load_stock, load_tokenizer

FORMATS: list[Format | None] = [
    None,
    Int8(),
    Fp8Block(),
    Int4(),
    Int4(group_size=32, zero_points=True),
    Mxfp4(),
    Nvfp4(),
]

# Each row's name, format and `fp8_activations`.
ROWS = [(f"`{format or 'bf16'}`", format, False) for format in FORMATS]
ROWS += [(f"{name}, `fp8_activations`", format, True) for name, format, _ in ROWS if format and format.bits == 4]


@torch.no_grad()
def log_probabilities(model: torch.nn.Module, tokens: Tensor) -> Tensor:
    return model(tokens).logits[0].double().log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rows", nargs="+", default=[""], help="only those whose name holds one of these texts")
    options = parser.parse_args()
    tokens = load_tokenizer(options.model)(TEXT, return_tensors="pt").input_ids.to(options.device)
    exact = log_probabilities(load_stock(options.model, options.device, torch.float32), tokens)
    print(f"{tokens.numel()} tokens\n\n| Format | Routed experts, MB | KL | Top-1 agreement |\n|---|--:|--:|--:|")
    for row, format, fp8 in ROWS:
        if not any(text in row for text in options.rows):
            continue
        gc.collect()
        model = load_model(
            options.model, device=options.device, dtype=torch.bfloat16, format=format, fp8_activations=fp8
        )
        size = sum(tensor.nbytes for name, tensor in model.state_dict().items() if ".experts." in name)
        ours = log_probabilities(model, repeated_for_fp8(model, tokens) if fp8 else tokens)
        del model
        divergence = (exact.exp() * (exact - ours)).sum(-1).mean()
        agreement = (exact.argmax(-1) == ours.argmax(-1)).double().mean()
        print(f"| {row} | {size / 1e6:,.0f} | {divergence:.4f} | {agreement:.1%} |", flush=True)


if __name__ == "__main__":
    main()
