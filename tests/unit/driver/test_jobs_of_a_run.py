"""Between the jobs of one run, settings and input files change, go and come back at random.

Each job trains as one plain loop does that is given the same settings from the same steps on, or it is refused and
changes nothing.
"""

import random
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from raynpu import InputError
from raynpu.data.order import sample_at
from tests.support.lm.tiny import TEXT, bpe, save_model, save_tokenizer

JOBS = 16
SEQ_LEN = 24
BATCH = 3
SEED = 5
FIXED = {
    "run.seed": (SEED, 6),
    "train.batch_size": (BATCH, 4),
    "data.seq_len": (SEQ_LEN, 20),
    "data.document_mask": (False, True),
    "optimizer.name": ("adamw", "adam"),
    "model.config.num_attention_heads": (2, 1),
    "model.init": (None, "small_init"),
}
CHANGEABLE = {
    "optimizer.lr": (0.003, 0.01, 0.0005),
    "optimizer.weight_decay": (0.3, 0.0),
    "optimizer.eps": (1e-4, 1e-2),
    "train.grad_clip": (0.2, None, 0.7),
    "checkpoint.keep": (None, 2),
}
HELD_OUT = ("Order 2001 of the day", "Quiz: 77 zebras?")


class PlainLoop:
    """transformers and torch alone, but for the order of the samples."""

    def __init__(self, base):
        self.model = AutoModelForCausalLM.from_pretrained(base)
        self.tokenizer = AutoTokenizer.from_pretrained(base)
        self.tokens = torch.tensor(self.tokenizer(TEXT).input_ids)
        groups = [[each for each in self.model.parameters() if (each.ndim > 1) == decays] for decays in (True, False)]
        self.optimizer = torch.optim.AdamW([{"params": group} for group in groups], betas=(0.9, 0.95), weight_decay=0)
        self.losses = {}

    def step(self, settings):
        first = len(self.losses) * BATCH
        samples = (len(self.tokens) - 1) // SEQ_LEN
        starts = [sample_at(position, samples, SEED) * SEQ_LEN for position in range(first, first + BATCH)]
        rows = torch.stack([self.tokens[start : start + SEQ_LEN + 1] for start in starts])
        loss = self.model(input_ids=rows, labels=rows).loss
        loss.backward()
        if settings["train.grad_clip"]:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), settings["train.grad_clip"])
        for group in self.optimizer.param_groups:
            group.update(lr=settings["optimizer.lr"], eps=settings["optimizer.eps"])
        self.optimizer.param_groups[0]["weight_decay"] = settings["optimizer.weight_decay"]
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses[len(self.losses) + 1] = loss.item()

    def score(self, text):
        ids = self.tokenizer(text, return_tensors="pt").input_ids
        return self.model(input_ids=ids, labels=ids).loss.item()


class Files:
    """The run's inputs. Each is as it was, edited in place, or gone."""

    def __init__(self, folder):
        self.base = folder / "base"
        self.train = folder / "train.txt"
        self.val = folder / "val.txt"
        self.tokenizer = folder / "tokenizer"
        save_model(self.base, "llama", vocab_size=320)
        save_tokenizer(self.base)
        self.states = {}
        for name in ("train", "val", "tokenizer"):
            self.set(name, "as it was")

    def set(self, name, state):
        self.states[name] = state
        is_edited = state == "edited"
        if name == "tokenizer":
            shutil.rmtree(self.tokenizer, ignore_errors=True)
            if state != "gone":
                save_tokenizer(self.tokenizer)
            if is_edited:
                bpe(size=280).save(str(self.tokenizer / "tokenizer.json"))
        elif state == "gone":
            getattr(self, name).unlink(missing_ok=True)
        elif name == "train":
            self.train.write_text(TEXT.replace("1997", "1979", is_edited))
        else:
            self.val.write_text(HELD_OUT[is_edited])

    def move_training_data(self):
        self.train.unlink(missing_ok=True)
        self.train = self.train.with_stem(self.train.stem + "_")
        self.set("train", self.states["train"])

    def settings(self):
        return {f"data.{name}": str(getattr(self, name)) for name in self.states} | {"train.init_from": str(self.base)}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in (1, 2))])
def test_each_job_trains_as_an_uninterrupted_run_or_changes_nothing(train, tmp_path, seed):
    chance = random.Random(seed)
    files = Files(tmp_path)
    plain = PlainLoop(files.base)
    run = train.run()
    settings = {key: values[0] for key, values in (FIXED | CHANGEABLE).items()} | files.settings()
    train(settings, {"train.steps": 1, "schedule.name": "constant", "checkpoint.every": 1})
    plain.step(settings)
    shutil.rmtree(files.base)
    scored_on = HELD_OUT[0]
    scores = {1: plain.score(HELD_OUT[0])}
    outcomes = []
    for _ in range(JOBS):
        for name in files.states:
            files.set(name, chance.choices(["as it was", "edited", "gone"], [8, 1 + 3 * (name == "val"), 1])[0])
        if chance.random() < 0.15:
            files.move_training_data()
        given = {key: value for key, value in (settings | files.settings()).items() if chance.random() < 0.4}
        given |= {key: chance.choice(values) for key, values in CHANGEABLE.items() if chance.random() < 0.3}
        wrong = {key: values[1] for key, values in FIXED.items() if chance.random() < 0.02}
        wrong |= {"train.init_from": str(tmp_path / "other")} if chance.random() < 0.05 else {}
        wanted = settings | given
        more = chance.choice([0, 1, 2, 2, 3])
        held_out = HELD_OUT[files.states["val"] == "edited"]
        has_inputs = files.states["train"] == "as it was" and wanted["data.train"] == str(files.train)
        has_inputs &= files.states["val"] != "gone"
        has_inputs &= "data.tokenizer" not in given or files.states["tokenizer"] == "as it was"
        is_idle = not more and (held_out != scored_on or any(wanted[key] != settings[key] for key in CHANGEABLE))
        job = (given | wrong, {"train.steps": len(plain.losses) + more, "engine.name": chance.choice(["ddp", "fsdp"])})
        before = run.files()
        held = run.checkpoints()
        outcomes.append(has_inputs and not wrong and not is_idle)
        if not outcomes[-1]:
            with pytest.raises(InputError):
                train(*job)
            assert run.files() == before
            continue
        result = train(*job, workers=chance.choice([1, 2])).result
        if more:
            settings = wanted
            for _ in range(more):
                plain.step(settings)
            scores = (scores if held_out == scored_on else {}) | {len(plain.losses): plain.score(held_out)}
            scored_on = held_out
        assert run.curve() == pytest.approx(plain.losses, abs=1e-4)
        assert result["metrics"]["val/loss"] == pytest.approx(scores[len(plain.losses)], abs=1e-4)
        assert result["best"]["step"] == min(scores, key=scores.get) in run.checkpoints()
        if settings["checkpoint.keep"] is None:
            assert set(held) <= set(run.checkpoints())
    assert 4 <= sum(outcomes) <= JOBS - 4
