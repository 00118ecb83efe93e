"""Pretrain a language model: `python jobs/pretrain.py [CONFIG...] [key=value...]`."""

from pathlib import Path

from raynpu.cli import run_script, train

QUICK_START = Path(__file__).resolve().parents[1] / "configs" / "pretrain" / "quickstart.yaml"

if __name__ == "__main__":
    run_script(train.job("lm", QUICK_START))
