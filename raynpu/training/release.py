"""Frees what a failed attempt has left in a rank whose process goes on to the next attempt."""

import gc
from contextlib import ExitStack

from raynpu.accelerators.npu.environment import interface_of
from raynpu.config.environment import scoped_environment


def release(leftovers: ExitStack) -> None:
    """Frees the attempt's tensors and process groups. `leftovers` undoes what would outlive its references."""
    import torch
    import torch.distributed as dist

    if not dist.is_initialized():
        # A single rank has destroyed its group already, and DeepSpeed asks for its rank as it cleans up.
        with scoped_environment({"GLOO_SOCKET_IFNAME": interface_of("127.0.0.1") or "lo"}):
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    leftovers.close()
    dist.destroy_process_group()
    gc.collect()
    for kind in ("npu", "cuda"):
        module = getattr(torch, kind, None)
        if module is not None and module.is_initialized():
            module.empty_cache()
            module.reset_peak_memory_stats()
