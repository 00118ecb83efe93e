"""Score a model: `python jobs/evaluate.py SOURCE [CONFIG...] [key=value...]`."""

from raynpu.cli import run_script
from raynpu.cli.models import evaluate

if __name__ == "__main__":
    run_script(evaluate)
