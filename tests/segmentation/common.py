from raynpu.config.loading import load_config
from raynpu.tasks import section_types
from raynpu.tasks.segmentation.task import SegmentationTask

SMALL = {
    "task": "segmentation",
    "model": {"encoder": "test_resnet", "decoder": {"decoder_channels": [16, 16, 8, 8, 8]}},
    "data": {"layout": "shapes", "crop_size": 64},
    "train": {"steps": 3, "batch_size": 4},
    "eval.enabled": False,
}


def config_for(*layers):
    return load_config([{"task": "segmentation", "model.encoder": "test_resnet"}, *layers], section_types)


def task_for(*layers):
    return SegmentationTask(config_for(*layers))


def camvid(shared_data):
    folder = shared_data / "camvid"
    parts = {part: {"images": f"{folder}/{part}", "masks": f"{folder}/{part}annot"} for part in ("train", "val")}
    return {"data": {"layout": "folders", "classes": 11, "ignore_index": 11, **parts}}
