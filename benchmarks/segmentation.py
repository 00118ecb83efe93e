"""Images a second for a U-Net, read and augmented from disk, beside a plain DDP loop with a DataLoader."""

import statistics

from benchmarks.contest import data_folder, ours, peer, report, take_turns, verdict

WARM = 3
STEPS = 18
BATCH = 4
WORKERS = 2
CROP = 160
CLASSES = 11


def segmentation(rounds):
    folders = {"images": str(data_folder() / "camvid/train"), "masks": str(data_folder() / "camvid/trainannot")}
    recipe = {
        "task": "segmentation",
        # torch's synchronised BatchNorm refuses the CPU, so both normalise within a rank.
        "model": {"arch": "unet", "encoder": "resnet18", "norm": "batch"},
        "data": {"train": folders, "classes": CLASSES, "ignore_index": CLASSES, "crop_size": CROP},
        "data.augment": {"scale": [0.9, 1.6], "color_jitter": 0.3},
        "train": {"steps": STEPS, "batch_size": BATCH * WORKERS},
        "cluster": {"launcher": "local", "workers": WORKERS, "device": "cpu"},
        "log.every": 3,
    }
    settings = {"steps": STEPS, "batch": BATCH, "workers": WORKERS, "device": "cpu", "log_every": 3, **folders}
    settings |= {"crop": CROP, "classes": CLASSES, "short_sides": [162, 288]}
    trials = take_turns(
        {"raynpu, MLflow": (ours(recipe), STEPS), "plain DDP": (peer("segment", settings), STEPS)}, rounds
    )
    yield report("Images/s", trials, lambda t: t.steps_per_s(WARM, STEPS) * BATCH * WORKERS, ["plain DDP"], 1.15)
    waits = [t.at(STEPS, "perf/data_wait_s") / t.at(STEPS, "perf/step_s") for t in trials["raynpu, MLflow"]]
    yield verdict("share of a step spent waiting for data", statistics.median(waits), 0.03)
