"""The checks of `make test-device`, most telling first. The report is rewritten after each."""

import importlib.util
import json
import math
import subprocess
import sys
import time
from functools import cached_property, partial

from benchmarks.contest import trial
from benchmarks.throughput import gpt2_124m
from raynpu.accelerators.npu.software_checks import check_triton
from tests.support.lm import chats
from tests.support.lm.tiny import save_model, save_tokenizer
from tests.support.runs import ENGINES, QUIET, TINY_LM, TOY, Run, background, largest_difference, overrides

LLAMA = [TINY_LM, {"model.family": "llama", "train": {"steps": 8, "micro_batch_size": 2}}]
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MIXTURE = [*LLAMA, {"model": {"family": "qwen3_moe", "config": _EXPERTS}, "engine.precision": "fp32"}]
# The same as in tests/integration/test_gpu.py.
TOLERANCES = {"fp32": 1e-4, "bf16": 0.02, "fp16": 0.003}
# One check that hangs must leave time for the others.
LONGEST_JOB_S = 150


class Checks:
    def __init__(self, scratch, device, deadline):
        self.scratch = scratch
        self.device = device
        self.deadline = deadline

    def patience_s(self):
        if (left := self.deadline - time.monotonic()) <= 0:
            raise TimeoutError("no time was left")
        return min(left, LONGEST_JOB_S)

    def train(self, name, *layers, program="raynpu"):
        cluster = {"launcher": "local", "device": self.device["kind"], "workers": 1}
        place = {"run": {"name": name, "storage": str(self.scratch)}, "cluster": cluster}
        log = self.scratch / f"{name}.log"
        patience_s = self.patience_s()
        with background([sys.executable, "-m", program, "train", *overrides(QUIET, place, *layers)], log) as job:
            try:
                assert job.wait(patience_s) == 0, log.read_text()[-3000:]
            except subprocess.TimeoutExpired:
                raise TimeoutError(f"no end after {patience_s:.0f} s: {log.read_text()[-3000:]}") from None
        return Run(self.scratch / name)

    @cached_property
    def on_the_cpu(self):
        return self.train("cpu", *LLAMA, {"cluster.device": "cpu", "engine.precision": "fp32"}).curve()

    def follows_the_cpu(self, engine, precision):
        workers = 1 if engine == "ddp" else min(self.device["count"], 2)
        options = {"engine": {"precision": precision, "initial_loss_scale": 1024}, "cluster.workers": workers}
        run = self.train(f"{engine}-{precision}", *LLAMA, ENGINES[engine], options)
        started = run.events("worker_started")[0]
        return _compared(run.curve(), self.on_the_cpu, precision) | {
            k: started[k] for k in ("workers", "backend", "fused_ops")
        }

    @cached_property
    def mixture_on_the_cpu(self):
        return self.train("mixture-cpu", *MIXTURE, {"cluster.device": "cpu"}).curve()

    def divides(self, axis):
        run = self.train(axis, *MIXTURE, {"engine": {"name": "fsdp", f"{axis}_parallel": 2}, "cluster.workers": 2})
        return _compared(run.curve(), self.mixture_on_the_cpu, "fp32")

    def tunes_on_chats(self):
        save_model(base := self.scratch / "base", "llama", vocab_size=320)
        save_tokenizer(base)
        records = [{"messages": chats.turns(("user", f"{n}+{n}?"), ("assistant", str(2 * n)))} for n in range(60)]
        data = {"format": "chat", "chat_template": chats.PLAIN, "seq_len": 48}
        data["train"] = chats.write_lines(self.scratch / "chats.jsonl", records)
        options = {"data": data, "model.lora": {"rank": 4}, "optimizer.lr": 0.01, "engine.precision": "fp32"}
        options["train"] = {"init_from": str(base), "steps": 6, "batch_size": 4}
        run = self.train("chat", options)
        on_the_cpu = self.train("chat-cpu", options, {"cluster.device": "cpu"})
        return _compared(run.curve(), on_the_cpu.curve(), "fp32")

    def resumes_from_a_snapshot(self):
        options = {"model.dropout": 0.2, "engine.deterministic": True, "checkpoint.every": 0, "data.step_s": 0.05}
        kill = {"data.faults": [{"kind": "kill", "at": 8, "once": str(self.scratch / "struck")}]}
        kill["recovery.snapshot_every"] = 2
        killed = self.train("killed", TOY, options, kill, program="tests.device.rank_apart")
        assert [event["source"] for event in killed.events("resumed")] == ["memory"], "it resumed from no snapshot"
        return _is_same_state(killed, self.train("unharmed", TOY, options))

    def isolates_documents(self):
        """The fused attention over documents, in full and in a window, against the CPU's plain form."""
        corpus = self.scratch / "documents.jsonl"
        corpus.write_text("".join(f'{{"text": "{number ** (number % 7)}"}}\n' for number in range(400)))
        window = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1, "num_key_value_heads": 1}
        data = {"train": str(corpus), "document_mask": True}
        options = [*LLAMA, {"model": {"family": "qwen3", "config": window}, "data": data}]
        run = self.train("documents", *options, {"engine.precision": "bf16"})
        fused = run.events("worker_started")[0]["fused_ops"]
        assert "varlen_attention" in fused, f"the fused attention is not in use, only {fused}"
        on_the_cpu = self.train("documents-cpu", *options, {"cluster.device": "cpu", "engine.precision": "fp32"})
        return _compared(run.curve(), on_the_cpu.curve(), "bf16") | {"fused_ops": fused}

    def resumes_bit_for_bit(self):
        options = {"model.config.hidden_dropout": 0.1, "schedule.name": "constant", "engine.deterministic": True}
        self.train("resumed", TINY_LM, options, {"train.steps": 3})
        resumed, whole = (self.train(name, TINY_LM, options, {"train.steps": 8}) for name in ("resumed", "whole"))
        assert [event["step"] for event in resumed.events("resumed")] == [3], "it did not resume from step 3"
        return _is_same_state(resumed, whole)

    @cached_property
    def work(self):
        text = self.scratch / "squares.txt"
        text.write_text("".join(f"The square of {number} is {number**2}.\n" for number in range(100_000)))
        work = gpt2_124m(str(text), self.device["kind"])
        if self.device["fp32_tflops"] < 1:
            # An emulated device. The whole model still runs, and the report shows on how little.
            work.seq_len = 32
            work.batch = 1
            work.warm = 1
            work.steps = 3
            work.log_every = 1
        return work

    def benchmark(self, name):
        work = self.work
        local = {"cluster.launcher": "local", "mlflow.enabled": False}
        engine = {"engine": {"precision": "bf16", "compile": name == "compiled"}}
        contestant, steps = work.peer("ddp") if name == "peer" else work.ours(local, engine)
        timed = trial(contestant, self.scratch / name, steps, timeout_s=self.patience_s())
        assert math.isfinite(loss := timed.at(steps, "train/loss")), f"the loss is {loss}"
        last = next(row for row in timed.rows if row["step"] == steps)
        figures = {"tokens_per_s": work.tokens_per_s(timed), "mfu": last.get("perf/mfu")}
        return figures | {"batch": work.batch, "seq_len": work.seq_len, "timed_steps": work.steps - work.warm}

    def compares_speeds(self):
        """As the self-test does. The figures are reported, and not judged."""
        command = [sys.executable, "-m", "tests.device.speed", self.device["kind"], str(self.device["fp32_tflops"])]
        done = subprocess.run(command, capture_output=True, text=True, timeout=self.patience_s())
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout.splitlines()[-1])

    def in_order(self):
        checks = {
            "bf16": partial(self.follows_the_cpu, "ddp", "bf16"),
            "fp16": partial(self.follows_the_cpu, "ddp", "fp16"),
            "FSDP": partial(self.follows_the_cpu, "fsdp", "fp32"),
            "resume": self.resumes_bit_for_bit,
            "snapshot": self.resumes_from_a_snapshot,
            "document masks": self.isolates_documents,
            "chat and LoRA": self.tunes_on_chats,
        }
        if self.device["count"] > 1:
            axes = ("tensor", "context", "expert", "pipeline")
            checks |= {f"{axis} parallelism": partial(self.divides, axis) for axis in axes}
        if importlib.util.find_spec("deepspeed"):
            checks["ZeRO-2"] = partial(self.follows_the_cpu, "zero2", "bf16")
        checks["fused operators and Qwen3-0.6B"] = self.compares_speeds
        checks["GPT-2 124M"] = partial(self.benchmark, "eager")
        if self.device["kind"] != "npu" or check_triton().status == "ok":
            checks["GPT-2 124M, compiled"] = partial(self.benchmark, "compiled")
            checks["GPT-2 124M, a plain compiled loop"] = partial(self.benchmark, "peer")
        return checks


def _compared(losses, on_the_cpu, precision):
    difference = largest_difference(losses, on_the_cpu)
    tolerance = TOLERANCES[precision]
    assert difference < tolerance, f"the losses differ from the CPU's by {difference:g}, and may by {tolerance:g}"
    return {"largest_loss_difference": difference}


def _is_same_state(run, unbroken):
    difference = largest_difference(run.tensors(), unbroken.tensors())
    assert difference == 0, f"the state differs from an unbroken run's by {difference:g}"
    return {"largest_state_difference": difference}


def outcome_of(check):
    started = time.monotonic()
    try:
        outcome = {"passed": True, **check()}
    except Exception as error:
        outcome = {"passed": False, "error": f"{type(error).__name__}: {error}"}
    return outcome | {"seconds": round(time.monotonic() - started, 1)}


def probe():
    command = [sys.executable, "-m", "tests.device.probe"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=LONGEST_JOB_S)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def run_checks(scratch, path, deadline, only):
    report = {"format_version": 1, "passed": False, "checks": {}}

    def record(name, check):
        report["checks"][name] = outcome = outcome_of(check)
        print(f"{'ok' if outcome['passed'] else 'FAILED'}  {name}: {outcome.get('error') or outcome}", flush=True)
        path.write_text(json.dumps(report, indent=2))
        return outcome

    if (device := record("device", probe))["passed"]:
        for name, check in Checks(scratch, device, deadline).in_order().items():
            if not only or name in only:
                record(name, check)
        for name in set(only) - report["checks"].keys():
            report["checks"][name] = {"passed": False, "error": "There is no such check on this machine."}
    report["passed"] = all(outcome["passed"] for outcome in report["checks"].values())
    path.write_text(json.dumps(report, indent=2))
    print(f"The report is {path}.")
    return 0 if report["passed"] else 1
