"""Checks of `fp8_activations`, which test_layer.py's groups run."""

import pytest

from moe_layer import quantize, save_layer
from moe_layer.errors import ConfigError
from moe_layer.parallel import ExpertParallel
from tests import oracle
from tests.builders import HIDDEN, make_layer, randn
from tests.formats.cases import assert_fp8_close, fewest_for_fp8

LARGE = fewest_for_fp8()


def a_call_has_fp8_activations_where_the_whole_layers_would(place):
    layer = quantize(make_layer(place.device), "mxfp4", fp8_activations=True)
    save_layer(layer, file := place.folder / f"fp8-{place.rank}.safetensors")
    summing = ExpertParallel(layer, mode="all_reduce")
    exchanging = ExpertParallel.load(file, device=place.device, fp8_activations=True)
    odd = place.rank % 2
    for sharded, count in (
        (summing, LARGE - 1),
        (summing, LARGE),
        (exchanging, LARGE - odd),
        (exchanging, LARGE * odd),
    ):
        x = randn(count, HIDDEN, device=place.device, seed=count)
        (assert_fp8_close if count >= LARGE else oracle.assert_tokens_close)(sharded(x), layer(x))


def ranks_must_agree_on_fp8_activations(place):
    if place.ranks > 1:
        with pytest.raises(ConfigError, match="fp8_activations is False on rank 0, but True on rank 1"):
            ExpertParallel(quantize(make_layer(place.device), "mxfp4", fp8_activations=place.rank == 1))


CHECKS = [a_call_has_fp8_activations_where_the_whole_layers_would, ranks_must_agree_on_fp8_activations]
