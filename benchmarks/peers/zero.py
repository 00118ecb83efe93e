"""A plain DeepSpeed loop under ZeRO-2, for torchrun."""

import deepspeed
import torch

from benchmarks.peers.common import batches, bind, language_model, log, settings

job = settings()
bind(job)
# As in raynpu: building its shared-memory extension takes minutes.
deepspeed.ops.__compatible_ops__ = {}
model = language_model(job)
config = {
    "train_micro_batch_size_per_gpu": job.batch,
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 5e7},
}
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
for step, batch in zip(range(1, job.steps + 1), batches(job), strict=False):
    loss = engine(**batch).loss
    engine.backward(loss)
    engine.step()
    log(job, step, loss.detach())
