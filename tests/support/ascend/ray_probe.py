"""A job that records what Ray says of its workers, and a user's script around it."""

import json
import os
import sys
import threading
from pathlib import Path

import ray
import ray.train

import raynpu
from tests.support.runs import Run, wait_until
from tests.toy import ToyTask


class Probe(ToyTask):
    def loss(self, model, batch):
        context = ray.get_runtime_context()
        rank = os.environ["RANK"]
        seen = {
            "rank": ray.train.get_context().get_world_rank(),
            "pid": os.getpid(),
            "actor": repr(context.current_actor),
            "resources": context.get_assigned_resources(),
            "greeting": os.environ.get("GREETING"),
        }
        if rank == "0":
            reported = ray.train.get_all_reported_checkpoints()
            seen["reported"] = [(each.checkpoint.path, each.metrics) for each in reported]
            if reported:
                with reported[-1].checkpoint.as_directory() as copy:
                    seen["manifest"] = json.loads(Path(copy, "manifest.json").read_text())["step"]
        draft = Path(self.config.run.storage, f"draft{rank}")
        draft.write_text(json.dumps(seen))
        draft.replace(draft.with_name(f"seen{rank}"))
        return super().loss(model, batch)


def train_beside_own_placement_group():
    """The script makes a placement group without a name while the job runs, and must still have it afterwards."""
    ray.init()
    groups = []
    run = Run(sys.argv[1])

    def make_group():
        wait_until(lambda: run.last_step, "a step")
        groups.append(ray.util.placement_group([{"memory": 1}]))

    threading.Thread(target=make_group).start()
    try:
        raynpu.train(*sys.argv[2:])
    except raynpu.Interrupted:
        assert ray.util.placement_group_table(groups[0])["state"] == "CREATED"
        wait_until(lambda: ray.available_resources().get("NPU") == 4, "the chips to be free", timeout_s=30)
        assert not [actor for actor in ray.util.list_named_actors(True) if actor["namespace"] == "raynpu"]
        assert "deepspeed" not in sys.modules and "torch_npu" not in sys.modules
        sys.exit(130)
