"""Frees what a failed attempt has left in a rank whose process goes on to the next attempt."""

import gc
from contextlib import ExitStack


def release(leftovers: ExitStack) -> None:
    """Frees the attempt's tensors and process groups. `leftovers` undoes what would outlive its references."""
    import torch
    import torch.distributed as dist

    leftovers.close()
    if dist.is_initialized():
        dist.destroy_process_group()
    gc.collect()
    for kind in ("npu", "cuda"):
        module = getattr(torch, kind, None)
        if module is not None and module.is_initialized():
            module.empty_cache()
