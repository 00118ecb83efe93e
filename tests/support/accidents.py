"""What happens to a run folder, at a chosen moment."""

import json
import time

from raynpu.driver.recorder import Recorder


def at_step(monkeypatch, step, accident):
    """`accident` happens once, in the driver, as it hears of that step. The ranks go on meanwhile."""
    usual = Recorder.progress
    pending = [accident]

    def progress(recorder, message):
        if message.step >= step and pending:
            pending.pop()()
        usual(recorder, message)

    monkeypatch.setattr(Recorder, "progress", progress)


def take_over(run, ended):
    """Another job has taken the lease, and may have `ended`. Returns the files as that job left them."""
    lease = run.folder / "lease.json"
    lease.unlink() if ended else lease.write_text(json.dumps({"token": "another"}))
    # A write that had passed its check is done by then.
    time.sleep(0.3)
    return run.files()


def add_a_byte(checkpoint):
    for shard in checkpoint.glob("*.safetensors"):
        shard.write_bytes(shard.read_bytes() + b"\n")


def flip_a_bit(checkpoint):
    shard = max(checkpoint.glob("*.safetensors"))
    data = bytearray(shard.read_bytes())
    data[-3] ^= 1
    shard.write_bytes(data)


def lose_the_manifest(checkpoint):
    (checkpoint / "manifest.json").unlink()
