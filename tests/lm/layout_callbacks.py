"""What tests do to a divided model from inside its run."""

import os
import signal
import time
from pathlib import Path

import raynpu


class Fail(raynpu.Callback):
    """Once, in the middle of the step after `step`, inside one of the rank's layers."""

    def __init__(self, kind, step, rank, once):
        self.kind, self.step, self.rank, self.once = kind, step, rank, Path(once)

    def after_step(self, run):
        if (run.step, run.rank) == (self.step, self.rank) and not self.once.exists():
            layer = next(layer for layer in run.model.model.layers if list(layer.parameters()))
            layer.mlp.register_forward_pre_hook(self.strike)

    def strike(self, *_):
        self.once.touch()
        if self.kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(3600)


class FreezeAndWatch(raynpu.Callback):
    def after_step(self, run):
        if run.step == 2:
            run.model.model.embed_tokens.requires_grad_(False)
            for layer in run.model.model.layers[:2]:
                layer.requires_grad_(False)
        for name in ("model.layers.3.mlp.experts.down_proj", "model.layers.0.self_attn.o_proj.weight"):
            weight = run.weight(name).flatten()
            run.log({f"watched/{name}": weight[::7].sum() - weight[5::11].sum()})


class CountWaits(raynpu.Callback):
    """On the emulated NPU: the waits for the device in the third step's passes through the last layer's experts."""

    def after_step(self, run):
        from tests.emulator.checks.experts import Calls

        if run.step == 2:
            self.calls, self.passes, block = Calls(), 0, run.model.model.layers[-1].mlp
            self.hooks = [block.register_forward_pre_hook(self.enter), block.register_forward_hook(self.leave)]
        elif run.step == 3:
            run.log({"waits_in_a_layer": self.calls.counts["waits"] / self.passes})
            for hook in self.hooks:
                hook.remove()

    def enter(self, *_):
        self.calls.__enter__()
        self.passes += 1

    def leave(self, *_):
        self.calls.__exit__(None, None, None)
