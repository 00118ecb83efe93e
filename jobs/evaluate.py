"""Score a model: `python jobs/evaluate.py SOURCE [CONFIG...] [key=value...]`."""

from raynpu.cli import evaluate, run_script

if __name__ == "__main__":
    run_script(evaluate.evaluate)
