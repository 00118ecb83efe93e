"""A plain DistributedDataParallel loop for a U-Net, with a DataLoader and torchvision's transforms, for torchrun."""

from pathlib import Path

import segmentation_models_pytorch as smp
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from benchmarks.peers.common import batches, bind, log, settings


class Pairs(torch.utils.data.Dataset):
    def __init__(self, job):
        self.images, self.masks = (sorted(Path(folder).iterdir()) for folder in (job.images, job.masks))
        self.augment = v2.Compose(
            [
                v2.RandomResize(*job.short_sides),
                v2.RandomCrop(job.crop, pad_if_needed=True, fill={tv_tensors.Mask: job.classes, "others": 0}),
                v2.RandomHorizontalFlip(),
                v2.ColorJitter(0.3, 0.3, 0.3),
                v2.ToImage(),
                v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64}, scale=True),
                v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
            ]
        )

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.augment(Image.open(self.images[index]), tv_tensors.Mask(Image.open(self.masks[index])))


job = settings()
bind(job)
model = smp.Unet("tu-resnet18", encoder_weights=None, classes=job.classes)
model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
loader = batches(job, Pairs(job), num_workers=1, persistent_workers=True)
for step, (images, masks) in zip(range(1, job.steps + 1), loader, strict=False):
    loss = torch.nn.functional.cross_entropy(model(images), masks[:, 0], ignore_index=job.classes)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    log(job, step, loss.detach())
