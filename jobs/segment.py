"""Train a segmentation model: `python jobs/segment.py [CONFIG...] [key=value...]`."""

from pathlib import Path

from raynpu.cli import run_script, train

QUICK_START = Path(__file__).resolve().parents[1] / "configs" / "segment" / "quickstart.yaml"

if __name__ == "__main__":
    run_script(train.job("segmentation", QUICK_START))
