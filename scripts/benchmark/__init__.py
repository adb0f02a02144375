"""Times moe_layer on a GPU, beside other projects' layers and beside the floor that the card sets.

    python -m scripts.benchmark layer ours transformers --shapes qwen3-30b
    python -m scripts.benchmark generate qwen3-30b/token "*/fast"
    python -m scripts.benchmark report build/benchmark.jsonl

vLLM, Humming, SonicMoE and FlashInfer run from their wheels, cut down and unpacked in $PEERS (by default .peers). They
need Python 3.12 and torch 2.11. Humming also needs vLLM's archive and a CUDA 13 toolkit, and FlashInfer needs vLLM's
and SonicMoE's archives and nvidia-ml-py. All compile for minutes, which --warm spreads over the host's cores:

    python -m scripts.benchmark pack vllm humming sonic flashinfer
    for archive in .peers/*.tar.xz; do tar -C .peers -xf $archive; done
    python -m scripts.benchmark layer ours transformers vllm --warm
    python -m scripts.benchmark layer ours sonic flashinfer --warm --tokens 4096 16384
    python -m scripts.benchmark layer ours-fp8 vllm-fp8 humming-fp8 deepgemm-fp8-gemms --warm
    python -m scripts.benchmark layer ours-int4 marlin-int4 humming-int4 --warm
    python -m scripts.benchmark layer ours-mxfp4 humming-mxfp4 ours-nvfp4 humming-nvfp4 --warm
    python -m scripts.benchmark layer ours-int4-a8 humming-int4-a8 ours-mxfp4-a8 humming-mxfp4-a8 --warm

A time is for the whole layer, router included: the median of CUDA-graph replays over distinct random inputs, with a
1 us kernel between calls. A wrong output fails the row. The floor is the larger of the bytes that must be read (the
chosen experts, once) at the card's read rate and the FLOPs at its dense rate, both measured in the same run.
A case's best peer is the fastest whole layer of another project in the same weight format. Names ending in -a8
round activations to FP8: their floor has the FP8 rate, and each of ours meets every such peer, and no other.

Each row is appended to --out as soon as it is known. A case that raises, crashes or hangs costs its own row alone,
and makes the exit status 1.
"""
