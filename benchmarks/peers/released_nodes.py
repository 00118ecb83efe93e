"""`benchmarks.simulated_nodes` in the words of commit 3e1f755, so that `benchmarks.scale` can measure that driver."""

import json
import multiprocessing
import time
from types import SimpleNamespace

from benchmarks import simulated_model as model


def start(config, run, commands):
    from raynpu.cluster.local import SpawnedFleet
    from raynpu.cluster.placement import WorkerPlacement, seats_for

    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=simulate, args=[theirs, run, commands])
    process.start()
    nodes = [f"{rank // model.ON_A_NODE:03d}" for rank in range(model.RANKS)]
    placed = [WorkerPlacement(node, "node", "127.0.0.1", 192, str(n % model.ON_A_NODE)) for n, node in enumerate(nodes)]
    return SpawnedFleet(config, seats_for(placed, "npu"), SimpleNamespace(connection=ours)), process


def simulate(connection, run, commands):
    shards = [model.Shard(rank) for rank in range(model.RANKS)]
    indices = [{name: [shape, "F32", start, n, 1] for name, shape, start, n in model.spans_of(s.rank)} for s in shards]
    order, is_training, ticked, ticks, outbox = None, False, 0.0, 0, []

    def say(kind, rank=0, **fields):
        outbox.append(json.dumps({"kind": kind, "attempt": order["attempt"], "rank": rank, **fields}).encode())

    while True:
        # The driver reads nothing while it sends its orders.
        while connection.poll(0.02):
            received = json.loads(connection.recv_bytes())
            if received["order"] == "start":
                order = received
                say("arrived", order["seat"]["rank"], port=1, host_name="node", physical_id=0)
            elif received["order"] == "meet":
                for shard in shards:
                    say("started", shard.rank, versions={"torch": "2.14.0"}, **model.STARTED)
                if saved := order["job"]["arguments"]["checkpoints"]:
                    say("resumed", step=saved[0], layout=model.LAYOUT)
                say("training", step=max(saved, default=0), layout=model.LAYOUT)
                is_training = True
            elif received["order"] == "kill":
                is_training = False
                for shard in shards:
                    say("exited", shard.rank, code=-9, on_order=True, stack="")
        command, step = None if commands.empty() else commands.get(), ticks // 2 + 1
        if command == "save":
            for shard, index in zip(shards, indices, strict=True):
                file = shard.write(run, step, order["job"]["arguments"]["tag"])
                say(
                    "shard",
                    shard.rank,
                    step=step,
                    facts={"progress": {"step": step}, "metrics": None},
                    file=file,
                    index=index,
                )
        elif command:
            say("failed", 3, cause="error", text=command, repeats=command == "end")
        if is_training and time.monotonic() - ticked >= 0.5:
            ticked, ticks = time.monotonic(), ticks + 1
            pace = {"step_s": 1, "busy_s": step / 3, "stepping_s": step, "paced": step, "samples": 1}
            for shard in shards:
                say(
                    "beat",
                    shard.rank,
                    mark=ticks,
                    step=step,
                    phase="update",
                    slow=False,
                    collectives=0,
                    stack=None,
                    **pace,
                )
        while outbox:
            connection.send_bytes(outbox.pop(0))
