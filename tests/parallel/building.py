"""Checks of how ranks build their parts: what each reads and holds, and that they fail together."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from moe_layer import MoEError, RouterConfig, load_layer, quantize, save_layer
from moe_layer.checkpoint.tensors import StoredTensor
from moe_layer.errors import CheckpointError, ConfigError, InputError
from moe_layer.formats import FORMATS
from moe_layer.parallel import ExpertParallel
from tests import oracle
from tests.builders import FULL, make_layer, randn
from tests.checkpoint.files import write_checkpoint


def write_files(folder):
    write_checkpoint(folder / "model")
    layer = make_layer("cpu", intermediate_size=128, **FULL)
    save_layer(layer, folder / "dense.safetensors")
    for format in FORMATS:
        save_layer(quantize(layer, format), folder / f"{format}.safetensors")


def assert_part_of(sharded, layer):
    """It holds the layer's tensors, of the experts only its own, and no memory beyond them."""
    held = sharded.local_experts
    expected = {k: t[held.start : held.stop] if k.startswith("experts.") else t for k, t in layer.state_dict().items()}
    torch.testing.assert_close(sharded.state_dict(), expected, rtol=0, atol=0)
    assert sharded.experts.format == layer.experts.format
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in sharded.state_dict().values())


def the_ranks_divide_the_experts(place):
    for count in (1, 2, 7, 16):
        layer = make_layer(place.device, num_experts=count, router=RouterConfig(top_k=1), expert_bias=True)
        sharded, held = ExpertParallel(layer), [None] * place.ranks
        assert_part_of(sharded, layer)
        dist.all_gather_object(held, sharded.local_experts)
        assert [expert for share in held for expert in share] == list(range(count))
        assert max(map(len, held)) - min(map(len, held)) <= 1
        sharded.half()
        assert {tensor.dtype for tensor in layer.state_dict().values()} == {torch.bfloat16}


def a_rank_reads_only_its_own_experts(place):
    def counted(*args, **kwargs):
        read.append(real(*args, **kwargs))
        return read[-1]

    real, files = StoredTensor.read, sorted(place.folder.glob("*.safetensors"))
    for source, index in [(place.folder / "model", 1), *((file, None) for file in files)]:
        layer = load_layer(source, index)
        for mode in ("all_to_all", "all_reduce"):
            read = []
            with mock.patch.object(StoredTensor, "read", counted):
                sharded = ExpertParallel.load(source, index, mode=mode)
            assert_part_of(sharded, layer)
            held = (*sharded.parameters(), *sharded.buffers())
            assert sum(part.nbytes for part in read) == sum(part.nbytes for part in held)
            x = randn(9, layer.config.hidden_size, device=place.device)
            oracle.assert_tokens_close(sharded(x), layer(x))
    converted = ExpertParallel.load(place.folder / "model", 2, dtype=torch.float32, batch_invariant=True)
    assert converted.experts.down_proj.dtype == torch.float32 and converted.experts.batch_invariant


def a_rank_may_quantise_as_it_loads(place):
    file = place.folder / "dense.safetensors"
    for format in FORMATS:
        assert_part_of(ExpertParallel.load(file, format=format), quantize(load_layer(file), format))


def a_rank_reads_its_share_of_a_quantised_checkpoint(place):
    folders = sorted(place.folder.glob("*/model"))
    assert folders
    for folder in folders:
        layer, sharded = load_layer(folder, 1), ExpertParallel.load(folder, 1)
        assert layer.experts.format is not None
        assert_part_of(sharded, layer)
        x = randn(9, layer.config.hidden_size, device=place.device, seed=place.rank)
        oracle.assert_tokens_close(sharded(x), layer(x))


def different_layers_fail_everywhere(place):
    last = place.ranks - 1
    reseeded = make_layer(place.device)
    reseeded.router.reset_parameters()
    for other, mode, difference in (
        (make_layer(place.device, num_experts=8), "all_to_all", "config.num_experts is 16 on rank 0, but 8"),
        (make_layer(place.device, router=RouterConfig(top_k=2)), "all_to_all", "router.top_k is 4 on rank 0, but 2"),
        (make_layer(place.device, activation="geglu"), "all_to_all", "swiglu on rank 0, but geglu"),
        (make_layer(place.device, torch.float16), "all_to_all", "dtype is torch.bfloat16 on rank 0, but torch.float16"),
        (quantize(make_layer(place.device), "mxfp4"), "all_to_all", "format is dense on rank 0, but (?i:mxfp4).*"),
        (make_layer(place.device, batch_invariant=True), "all_to_all", "batch_invariant is False on rank 0, but True"),
        (make_layer(place.device), "all_reduce", "mode is all_to_all on rank 0, but all_reduce"),
        (reseeded, "all_to_all", "the checksum of router.weight is .*"),
    ):
        with pytest.raises(ConfigError, match=f"{difference} on rank {last}"):
            ExpertParallel(other, mode=mode) if place.rank == last else ExpertParallel(make_layer(place.device))


def one_failure_fails_everywhere(place):
    model = place.folder / "model"

    def out_of_memory():
        with mock.patch.object(StoredTensor, "read", side_effect=MemoryError("no room")):
            ExpertParallel.load(model, 1)

    for fail, kind, message in (
        (lambda: ExpertParallel.load(place.folder / "absent", 1), CheckpointError, "absent does not exist"),
        (lambda: ExpertParallel.load(model, 0), CheckpointError, "Layer 0 .* is dense"),
        (lambda: ExpertParallel.load(model, 1, mode="ring"), ConfigError, "mode must be 'all_to_all' or 'all_reduce'"),
        (lambda: ExpertParallel.load(model, 1, device="card"), RuntimeError, "card"),
        (lambda: ExpertParallel(str(model)), InputError, "ExpertParallel.load takes a path"),
        (out_of_memory, MemoryError, "no room"),
    ):
        if place.rank == 1:
            with pytest.raises(kind, match=message):
                fail()
        else:
            with pytest.raises(MoEError, match=f"rank 1 could not build .*{kind.__name__}: .*{message}"):
                ExpertParallel.load(model, 1)


CHECKS = [
    the_ranks_divide_the_experts,
    a_rank_reads_only_its_own_experts,
    a_rank_may_quantise_as_it_loads,
    a_rank_reads_its_share_of_a_quantised_checkpoint,
    different_layers_fail_everywhere,
    one_failure_fails_everywhere,
]
