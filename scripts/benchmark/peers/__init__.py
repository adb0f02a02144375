"""Other projects' MoE layers as `x -> y` functions over a harness.Layer, router included.

vLLM, DeepGEMM, Humming, SonicMoE and FlashInfer run from their own wheels, unpacked in $PEERS (see pack.py).
"""

import os
from pathlib import Path

FOLDER = Path(os.environ.get("PEERS", ".peers")).resolve()
