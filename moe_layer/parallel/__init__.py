"""Expert parallelism on torch.distributed: one layer's routed experts, spread over the ranks of a process group."""

from moe_layer.parallel.layer import ExpertParallel

__all__ = ["ExpertParallel"]

ExpertParallel.__module__ = __name__  # so that a pickle names only public paths
