"""Callbacks and tasks with which tests act on a parallel model from inside its run."""

import os
import signal
import time
from functools import partial
from pathlib import Path

import torch

import raynpu


class Fail(raynpu.Callback):
    """Kills or hangs one rank once, inside one of its layers, during the step after `step`."""

    def __init__(self, kind, step, rank, once):
        self.kind = kind
        self.step = step
        self.rank = rank
        self.once = Path(once)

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
    """Freezes the embedding and two layers after step 2, and logs a checksum of two weights in each step."""

    def after_step(self, run):
        if run.step == 2:
            run.model.model.embed_tokens.requires_grad_(False)
            for layer in run.model.model.layers[:2]:
                layer.requires_grad_(False)
        for name in ("model.layers.3.mlp.experts.down_proj", "model.layers.0.self_attn.o_proj.weight"):
            weight = run.weight(name).flatten()
            run.log({f"watched/{name}": weight[::7].sum() - weight[5::11].sum()})


class CountOnTheNpu(raynpu.Callback):
    """Logs the waits and the operators on the AI CPU of step 4, which no save touches, and HCCL's memory."""

    def after_step(self, run):
        from emulated_chip.recording import take_recording

        from benchmarks.counting.tally import Tally

        recording = take_recording(goes_on=run.step == 3)
        if run.step == 4:
            counts = Tally(recording).counts()
            free, total = torch.npu.mem_get_info()
            hccl_mb = (total - free - torch.npu.memory_reserved()) / 2**20
            run.log({"waits": counts["waits"], "on_ai_cpu": counts["on_ai_cpu"], "hccl_mb": hccl_mb})


class ScaleEveryLayer(raynpu.Callback):
    """Hooks every entry of `layers`, which in a pipeline includes the placeholders for other stages' layers."""

    def before_training(self, run):
        for layer in run.model.base_model.layers:
            layer.register_forward_hook(lambda module, inputs, output: output * 1.5)


class HookOnOneRank(raynpu.Callback):
    """On rank 0 only, moves a hook that does nothing from a layer to the last norm and then to the head."""

    def after_step(self, run):
        modules = {1: run.model.model.layers[0].mlp, 2: run.model.model.norm, 3: run.model.lm_head}
        if run.rank == 0:
            for hook in getattr(self, "hooks", ()):
                hook.remove()
            self.hooks = [modules[run.step].register_forward_hook(lambda *_: None)] if run.step in modules else []


class DenoisingWithAPenalty(raynpu.LanguageModelTask):
    """Draws random numbers before and after the model's call, and reads the hidden states through a hook."""

    def hooked(self, model):
        return model.model.norm

    def count_targets(self, batch):
        return dict.fromkeys(("tokens", "penalty"), batch["targets"].numel())

    def loss(self, model, batch):
        seen = []
        is_hidden = torch.rand(batch["inputs"].shape) < 0.5
        with self.hooked(model).register_forward_hook(lambda module, inputs, output: seen.append(output)):
            terms = super().loss(model, batch | {"inputs": batch["inputs"].masked_fill(is_hidden, 0)})
        return terms | {"penalty": (seen[0][..., 0].square() * torch.rand(is_hidden.shape)).sum()}


class PenaltyOnALayer(DenoisingWithAPenalty):
    def hooked(self, model):
        return model.model.layers[0].mlp


class NoteDropout(raynpu.Callback):
    """Writes which values each of the rank's layers drops in its first pass."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def before_training(self, run):
        for number, layer in enumerate(run.model.base_model.layers):
            if hasattr(layer, "post_mlp_dropout"):
                layer.post_mlp_dropout.register_forward_hook(partial(self.note, self.folder / f"{run.rank}-{number}"))

    def note(self, path, module, inputs, output):
        if not path.exists():
            path.write_text(str((output == 0).tolist()))
