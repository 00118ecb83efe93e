"""The rules of docs/checkpoints.md, against saves, damage, resumes, changed settings and takeovers in random order."""

import json
import random
from contextlib import nullcontext

import pytest
from safetensors.torch import load_file

from raynpu import InputError, RunFailed
from tests.support import accidents
from tests.support.runs import TOY

SEEDS = [pytest.param(seed, marks=[] if seed < 2 else pytest.mark.thorough) for seed in range(8)]


class Story:
    """A run, and what must be true of it by this test's own account."""

    def __init__(self, train, seed):
        self.train = train
        self.run = train.run()
        self.chance = random.Random(seed)
        self.steps = 0
        self.pinned = set()
        self.has_saved = False
        # For each damaged checkpoint, its files from before and after.
        self.damaged = {}

    def intact(self):
        return [step for step in self.run.checkpoints() if step not in self.damaged]

    def files_of(self, step):
        return {path: path.read_bytes() for path in self.run.checkpoint(step).iterdir()}

    def damage(self):
        intact = self.intact()
        for step in intact if self.chance.random() < 0.4 else self.chance.sample(intact, min(len(intact), 1)):
            # A flipped bit shows only when a checkpoint is read, and until then it is retained like any other.
            ways = [accidents.add_a_byte, accidents.lose_the_manifest] + [accidents.flip_a_bit] * (step in self.pinned)
            before = self.files_of(step)
            self.chance.choice(ways)(self.run.checkpoint(step))
            self.damaged[step] = before, self.files_of(step)

    def repair(self):
        for step in list(self.damaged):
            for path, content in self.damaged.pop(step)[0].items():
                path.write_bytes(content)

    def change_the_seed(self):
        if self.has_saved:
            self.assert_refused(self.settings(), "run.seed=1")

    def resume(self, stolen=False):
        settings = self.settings()
        intact = self.intact()
        if self.has_saved and not intact:
            self.assert_refused(settings)
            return
        start = max(intact, default=0)
        rows = len(self.run.lines("metrics.jsonl"))
        saves = len(self.run.events("checkpoint_saved"))
        left = []
        with pytest.MonkeyPatch.context() as patch:
            if stolen:
                step = self.chance.randint(start + 2, self.steps)
                ended = self.chance.random() < 0.5
                accidents.at_step(patch, step, lambda: left.append(accidents.take_over(self.run, ended)))
            with pytest.raises(RunFailed, match="has taken the run") if stolen else nullcontext():
                self.train(TOY, settings)
        if stolen:
            assert self.run.files() == left[0], "only the holder of the lease writes"
            (self.run.folder / "lease.json").unlink(missing_ok=True)
        first = next(row["step"] for row in self.run.lines("metrics.jsonl")[rows:] if "train/loss" in row)
        assert first == start + 1, "it goes on from its newest good checkpoint"
        for event in self.run.events("checkpoint_saved")[saves:]:
            self.damaged.pop(event["step"], None)
        for step in [step for step in self.damaged if stolen and self.was_saved_anew(step)]:
            del self.damaged[step]
        self.pinned |= set(settings["checkpoint"]["at"]) & set(self.run.checkpoints())
        self.has_saved |= bool(self.run.checkpoints())

    def was_saved_anew(self, step):
        """A takeover can come between a commit and its event."""
        manifest = self.run.checkpoint(step) / "manifest.json"
        return manifest.exists() and manifest.read_bytes() != self.damaged[step][0][manifest]

    def lose_the_lease(self):
        self.resume(stolen=True)

    def settings(self):
        chance = self.chance
        self.steps += chance.randint(3, 8)
        at = chance.sample(range(1, self.steps + 1), chance.randint(0, 2))
        # A step that has passed without a checkpoint would be refused.
        newest = max([0, *self.run.checkpoints(), *self.damaged])
        at = [step for step in at if step > newest or step in self.intact()]
        return {
            "train.steps": self.steps,
            "optimizer.lr": chance.choice([0.01, 0.003]),
            "checkpoint": {"every": chance.randint(1, 4), "keep": chance.randint(1, 3), "at": at},
            "eval.every": chance.choice([0, 2]),
        }

    def assert_refused(self, *layers):
        before = self.run.files()
        with pytest.raises(InputError, match="cannot resume"):
            self.train(TOY, *layers)
        changed = {path.name for path, _ in self.run.files().items() ^ before.items()}
        assert changed <= {"events.jsonl"}, "a refusal only notes the damage that the ranks found"

    def check(self):
        assert self.pinned <= {*self.run.checkpoints(), *self.damaged}, "what was pinned stays"
        for step, (_, files) in self.damaged.items():
            assert files.items() <= self.files_of(step).items(), "what is damaged is left for its owner"
        model = self.run.folder / "model"
        result = self.run.result
        assert model.exists() or result["status"] != "finished"
        if model.exists():
            assert json.loads((model / "raynpu.json").read_text())["step"] == result["step"], "model/ is never stale"
            if result["step"] in self.intact():
                weights = self.run.weights(result["step"])["hidden.weight"]
                assert load_file(model / "model.safetensors")["hidden.weight"].equal(weights)


@pytest.mark.parametrize("seed", SEEDS)
def test_no_order_of_events_breaks_a_rule(train, seed):
    story = Story(train, seed)
    story.resume()
    events = [story.resume] * 3 + [story.damage] * 2 + [story.repair, story.change_the_seed, story.lose_the_lease]
    for event in story.chance.sample(events * 2, 2 * len(events)):
        event()
        story.check()
