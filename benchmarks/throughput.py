"""Tokens a second, memory and start-up for language models, beside plain DDP, Trainer, DeepSpeed and Ray Train."""

from dataclasses import dataclass

from benchmarks.contest import ours, peer, report, shakespeare, take_turns

PYTHIA_14M = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 6, "num_attention_heads": 4}
GPT2_124M = {"n_embd": 768, "n_layer": 12, "n_head": 12, "n_positions": 1024, "vocab_size": 50304}
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


@dataclass
class Work:
    family: str
    model: dict
    # Steps up to `warm` are not timed.
    warm: int
    steps: int
    log_every: int
    text: str
    seq_len: int = 256
    # Sequences for each worker.
    batch: int = 4
    workers: int = 2
    device: str = "cpu"

    def peer(self, name, **options):
        return peer(name, vars(self), **options), self.steps

    def ours(self, *layers, **options):
        recipe = {
            "model": {"family": self.family, "config": self.model},
            "data": {"train": self.text, "seq_len": self.seq_len},
            "train": {"steps": self.steps, "batch_size": self.batch * self.workers},
            "cluster": {"workers": self.workers, "device": self.device},
            "log.every": self.log_every,
        }
        return ours(recipe, *layers, **options), self.steps

    def tokens_per_s(self, trial):
        return trial.steps_per_s(self.warm, self.steps) * self.batch * self.workers * self.seq_len


def large_vocabulary(rounds):
    work = Work("gpt_neox", PYTHIA_14M | {"vocab_size": 50304}, 3, 15, 3, shakespeare())
    contestants = {
        "raynpu, Ray and MLflow": work.ours(),
        "plain DDP": work.peer("ddp"),
        "Trainer": work.peer("trainer"),
    }
    trials = take_turns(contestants, rounds)
    peers = ["plain DDP", "Trainer"]
    yield report("Tokens/s, Pythia-14M's shape", trials, work.tokens_per_s, peers, 1.5)
    peak = "perf/peak_memory_mb"
    yield report("Peak MB of a worker", trials, lambda trial: trial.at(work.steps, peak), peers, 0.75, False)


def zero(rounds):
    work = Work("gpt_neox", PYTHIA_14M | {"vocab_size": 50304}, 3, 15, 3, shakespeare())
    own = work.ours({"engine.name": "deepspeed", "cluster.launcher": "local"})
    trials = take_turns({"raynpu, MLflow": own, "plain DeepSpeed": work.peer("zero")}, rounds)
    yield report("Tokens/s under ZeRO-2", trials, work.tokens_per_s, ["plain DeepSpeed"], 1.4)


def small_vocabulary(rounds):
    """One worker, so that Ray and MLflow have a core to spare, as on a real host."""
    work = Work("gpt_neox", PYTHIA_14M | {"vocab_size": 256}, 10, 160, 10, shakespeare(), workers=1)
    contestants = {
        "raynpu, Ray and MLflow": work.ours(),
        "raynpu under torchrun": work.ours({"mlflow.enabled": False}, torchrun_workers=work.workers),
    }
    on_one_thread = {name: (_on_one_thread(command), steps) for name, (command, steps) in contestants.items()}
    trials = take_turns(on_one_thread, rounds)
    yield report("The cost of Ray and MLflow, in tokens/s", trials, work.tokens_per_s, ["raynpu under torchrun"], 0.98)


def _on_one_thread(command):
    return lambda folder: ["env", "OMP_NUM_THREADS=1", *command(folder)]


def start_up(rounds):
    work = Work("gpt_neox", PYTHIA_14M | {"vocab_size": 256}, 10, 110, 10, shakespeare())
    contestants = {
        "raynpu, Ray and MLflow": (work.ours()[0], 1),
        "plain Ray Train": (work.peer("ray_train", under_torchrun=False)[0], 1),
    }
    trials = take_turns(contestants, rounds)
    title = "Seconds from the command to the first step"
    yield report(title, trials, lambda trial: trial.seconds_to_first_step, ["plain Ray Train"], 0.8, False)


def gpt2_124m(text, device):
    return Work("gpt2", GPT2_124M | NO_DROPOUT, 20, 70, 10, text, 1024, 32, 1, device)


def on_device(rounds, device):
    work = gpt2_124m(shakespeare(), device)
    own = work.ours(
        {"engine": {"compile": True, "precision": "bf16"}, "cluster.launcher": "local", "mlflow.enabled": False}
    )
    trials = take_turns({"raynpu": own, "compiled loop": work.peer("ddp"), "Trainer": work.peer("trainer")}, rounds)
    yield report("Tokens/s, GPT-2 124M's shape in bf16", trials, work.tokens_per_s, ["compiled loop", "Trainer"], 1.0)
    print("  raynpu's MFU:", trials["raynpu"][-1].rows[-1].get("perf/mfu", "unknown; set cluster.peak_tflops"))
