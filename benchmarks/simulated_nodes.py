"""128 nodes in one Ray actor, which answer the driver as keepers and their ranks do. A step takes a second."""

import asyncio
import time
from functools import partial, reduce
from pathlib import Path
from types import SimpleNamespace

import psutil
import ray

from benchmarks import simulated_model as model
from raynpu.checkpoint.index import Entry, Run, merge
from raynpu.checkpoint.manifest import Progress
from raynpu.checkpoint.snapshots.segments import Segment, new_folder_name
from raynpu.launch.placement import WorkerPlacement, rank_infos
from raynpu.launch.ray.keeper import Keeper
from raynpu.launch.ray.launcher import RayLauncher, _Node
from raynpu.launch.ray.metrics import RunMetrics
from raynpu.training import messages
from raynpu.training.channel import BEAT_S

NODES = [f"node-{number:03d}" for number in range(model.RANKS // model.ON_A_NODE)]


def cost_of_a_message(count=200):
    """The CPU milliseconds in the sender and in a real keeper, at the pace of a node's heartbeats and steps."""

    class Measured(Keeper):
        async def cpu_s(self):
            return sum(psutil.Process().cpu_times()[:2])

    keeper = ray.remote(Measured).remote(new_folder_name(), {})
    beat = messages.encode_report(messages.Heartbeat(), "a", 0)
    ray.get(keeper.serve.remote([keeper.lifeline.remote()], 1))

    def cpu_s(send):
        in_keeper = ray.get(keeper.cpu_s.remote())
        in_rank = time.process_time()
        for number in range(count):
            send(number)
            time.sleep(0.05)
        return time.process_time() - in_rank, ray.get(keeper.cpu_s.remote()) - in_keeper

    busy = cpu_s(lambda number: keeper.post.remote("a", 0, number, beat))
    idle = cpu_s(lambda number: None)
    costs = [with_messages - without for with_messages, without in zip(busy, idle, strict=True)]
    ray.get(keeper.close.remote())
    ray.kill(keeper)
    return [1000 * seconds / count for seconds in costs]


class SimulatedLauncher(RayLauncher):
    """Only Ray Train and the placement are left out."""

    def request(self, run=None):
        self._actor = ray.remote(Nodes).remote(run.path)
        self._home = NODES[0]
        self._metrics = RunMetrics("run")

        def nothing(*_):
            pass

        group = SimpleNamespace(workers=[None] * model.RANKS, admit=nothing)
        idle = dict.fromkeys(("poll", "shortage", "dismiss_group"), nothing)
        self._devices = SimpleNamespace(group=group, poll_interval_s=2, **idle)
        for name in NODES:
            methods = ("begin", "deliver", "end_ranks", "collect", "ask_folder", "hold_will")
            calls = {each: SimpleNamespace(remote=partial(self._actor.call.remote, name, each)) for each in methods}
            self._nodes[name] = node = _Node(name, name, new_folder_name(), SimpleNamespace(**calls))
            self._listen(node, self._actor.work.remote(None))

    def place_ranks(self):
        self._end_attempt()
        pool = [WorkerPlacement(name, name, 192, str(device)) for name in NODES for device in range(model.ON_A_NODE)]
        return rank_infos(pool, "npu") if len(self.holders) == len(NODES) else None

    def command(self, command):
        self._actor.work.remote(command)


def whole_index():
    """Merged in a tree, as the ranks do."""
    indices = [
        {name: Entry(shape, "F32", 1, [Run(rank, start, start + n)] if n else []) for name, shape, start, n in spans}
        for rank, spans in enumerate(map(model.spans_of, range(model.RANKS)))
    ]
    while len(indices) > 1:
        indices = [reduce(merge, indices[n : n + 2]) for n in range(0, len(indices), 2)]
    return indices[0]


class Node(Keeper):
    """It batches as a keeper does."""

    async def hold_will(self, made_at, will):
        """The coordinator only keeps it."""

    def __init__(self, name, nodes):
        self.name = name
        self.nodes = nodes
        self.ranks = []
        self._batch = {}
        self._is_due = asyncio.Event()

    def say(self, message, rank):
        self._report(messages.encode_report(message, self.order.attempt, rank))

    async def begin(self, attempt, arrivals, batch_s, start):
        self.order = messages.decode(start)
        self._batch_s = batch_s
        self.ranks = [info.rank for info in self.order.ranks]
        for rank in self.ranks:
            self.say(messages.Arrived(port=1, host_name=self.name, physical_id=0, cann_log=None), rank)

    async def deliver(self, attempt, number, order):
        match messages.decode(order):
            case messages.ClaimPorts():
                self.say(messages.PortsClaimed(block=0), self.ranks[-1])
            case messages.Meet():
                for rank in self.ranks:
                    versions = {"torch": "2.14.0"} if rank == self.ranks[0] else None
                    self.say(messages.Started(versions=versions, **model.STARTED), rank)
                self.nodes.meet(self)

    async def end_ranks(self, attempt, number, order):
        self.nodes.met.discard(self)
        for rank in self.ranks:
            self.say(messages.Exited(on_order=True, stack="  File x, line 1\n" * 20), rank)

    async def ask_folder(self, method, *arguments):
        nodes = self.nodes
        if method == "store":
            for segment in arguments[0]:
                nodes.shards[segment.rank].write(nodes.run, segment.step, segment.tag)
        if method != "segments":
            return None
        held = [rank % model.RANKS for rank in range(self.ranks[0] - model.ON_A_NODE, self.ranks[-1] + 1)]
        return [
            Segment(nodes.tag, rank, step, nodes.shards[rank].size, nodes.shards[rank].checksum)
            for rank in held
            for step in nodes.snapshots[-2:]
        ]


class Nodes:
    def __init__(self, run):
        self.run, self.nodes = Path(run), {name: Node(name, self) for name in NODES}
        self.index = whole_index()
        self.shards = [model.Shard(rank) for rank in range(model.RANKS)]
        self.met = set()
        self.ticks = 0
        self.ticking = None
        self.step = 0
        self.snapshots = []
        self.tag = ""

    async def call(self, node, method, *arguments):
        return await getattr(self.nodes[node], method)(*arguments)

    async def work(self, command):
        self.ticking = self.ticking or asyncio.create_task(self.tick())
        if command == "save":
            self.finish_step("storage")
            for shard in self.shards:
                file = shard.write(self.run, self.step, self.tag)
                self.say(messages.ShardWritten(step=self.step, file=file), shard.rank)
        elif command:
            self.say(messages.Failed(cause="error", text=command, repeats=command == "end"), 3)

    def say(self, message, rank=0):
        self.nodes[NODES[rank // model.ON_A_NODE]].say(message, rank)

    def meet(self, node):
        self.met.add(node)
        if len(self.met) < len(NODES):
            return
        job = node.order.job
        self.tag = job.arguments["tag"]
        if job.arguments["snapshots"]["resume"]:
            self.step = self.snapshots[-1]
            self.say(messages.Resumed(step=self.step, layout=model.LAYOUT, config=job.config, from_memory=True))
        self.snapshots = []
        self.say(messages.Training(step=self.step, layout=model.LAYOUT, trainable=0))
        self.say(messages.ShardIndex(index=self.index))

    async def tick(self):
        while not await asyncio.sleep(BEAT_S):
            if len(self.met) < len(NODES):
                continue
            self.ticks += 1
            if self.ticks % 2 == 0:
                self.finish_step("memory" if self.ticks % 4 == 0 else None)
            pace = messages.Pace(step=self.step, last_step_s=1, stepping_s=self.step, busy_s=self.step / 3, samples=1)
            beat = messages.Heartbeat(
                mark=self.ticks, collectives=self.ticks, step=self.step, patience="step", pace=pace
            )
            for rank in range(model.RANKS):
                self.say(beat, rank)

    def finish_step(self, copied_to):
        self.step += 1
        facts = {"time": time.time(), "loss": 1.0, "gradient_is_finite": True, "kept_s": self.step}
        metrics = {"train/loss": 1.0, "train/lr": 1e-3} if self.step % 10 == 0 else {}
        self.say(messages.Stepped(step=self.step, metrics=metrics, spent={"steps": self.step}, **facts))
        if copied_to:
            self.snapshots += [self.step] * (copied_to == "memory")
            self.say(messages.StateCopied(to=copied_to, progress=Progress(step=self.step), metrics=None, held_s=0.01))
