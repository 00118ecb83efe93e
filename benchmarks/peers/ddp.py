"""A plain DistributedDataParallel loop, for torchrun. On a GPU or NPU it is compiled, in bf16."""

import torch

from benchmarks.peers.common import batches, bind, language_model, log, settings

job = settings()
device = bind(job)
is_fast = job.device != "cpu"
model = language_model(job).to(device)
if torch.distributed.get_world_size() > 1:
    model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
if is_fast:
    model = torch.compile(model)
for step, batch in zip(range(1, job.steps + 1), batches(job, pin_memory=is_fast), strict=False):
    with torch.autocast(job.device, torch.bfloat16, enabled=is_fast):
        loss = model(**{name: value.to(device, non_blocking=True) for name, value in batch.items()}).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    log(job, step, loss.detach())
