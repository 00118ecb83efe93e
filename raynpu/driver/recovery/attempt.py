"""Runs the ranks once, monitors them until all have ended, and finds the cause if they failed."""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from raynpu.accelerators.npu import rank_table
from raynpu.distributed.rank_info import Place, RankInfo
from raynpu.driver.recovery.failure import Failure, failure_of_exit
from raynpu.driver.recovery.watchdog import Hang, OutageNotices, Stragglers, Watchdog
from raynpu.errors import InputError
from raynpu.launch.launcher import Launcher
from raynpu.launch.placement import check_tensor_groups
from raynpu.training import messages
from raynpu.training.job import Job
from raynpu.training.messages import Cause, Message

OnMessage = Callable[[RankInfo, Message], None]
_OTHERS_CHECK_S = 20


class Attempt:
    """One start of the ranks. After `run`, either `failure` or `outcomes` says how it ended."""

    def __init__(self, launcher: Launcher, ranks: list[RankInfo], job: Job) -> None:
        check_tensor_groups(ranks, launcher.config.engine.tensor_parallel)
        self._launcher = launcher
        self.ranks = ranks
        self._job = job
        self._id = uuid.uuid4().hex[:12]
        self._nodes = {info.node for info in ranks}
        self._recovery = launcher.config.recovery
        stages = launcher.config.engine.pipeline_parallel
        self._watchdog = Watchdog(len(ranks), self._recovery, stages)
        self._stragglers = Stragglers(stages)
        self._outage_notices = OutageNotices(ranks, self._watchdog)
        self._exited: set[int] = set()
        # The ranks that claim HCCL's ports, each with the block that it has in the present round.
        self._port_blocks: dict[int, int | None] = {}
        self._failures: list[Failure] = []
        self._stop_deadline: float | None = None
        self._kill_deadline: float | None = None
        # After one device has failed its check, the others' results tell whether the fault is its own.
        self._checks_deadline: float | None = None
        self._has_work_to_save = self._hang_reported = False
        self.arrivals: dict[int, messages.Arrived] = {}
        # What each rank returned, if it ended well.
        self.outcomes: dict[int, dict[str, Any]] = {}
        # The stack of each rank that raised an error or was killed on order.
        self._stacks: dict[int, str] = {}

    @property
    def failure(self) -> Failure | None:
        """The root cause of the attempt's failure, or None if it has not failed.

        That is a failed device check, or else the first failure that is not merely a broken connection to another rank.
        """
        if len(self.outcomes) == len(self.ranks) or not self._failures:
            return None
        device_failures = [failure for failure in self._failures if failure.cause == "device"]
        first = min(device_failures or self._failures, key=lambda failure: failure.cause == "peer")
        suspects = first.suspects.union(*(failure.suspects for failure in device_failures))
        if not self._is_local_fault(list({failure.rank.rank for failure in device_failures if failure.rank})):
            first = replace(first, cause="error")
        if first.rank is None:
            return replace(first, suspects=suspects)
        arrival = self.arrivals.get(first.rank.rank)
        detail = self.stacks.get(first.rank.rank, "") if first.is_hang else first.detail
        return replace(first, suspects=suspects, detail=detail, cann_log=arrival.cann_log if arrival else None)

    @property
    def stacks(self) -> dict[int, str]:
        return self._watchdog.stacks | self._stacks

    def run(self, on_message: OnMessage, should_stop: Callable[[], bool]) -> None:
        """Starts the ranks and returns once they have ended. `on_message` gets the messages not handled here."""
        try:
            self._launcher.start(self._id, self._job, self.ranks)
            self._watch(on_message, should_stop)
        except BaseException:
            self._kill()
            raise

    def abandon(self) -> None:
        """Kills the ranks without a save."""
        self._kill()

    def _watch(self, on_message: OnMessage, should_stop: Callable[[], bool]) -> None:
        last_tick = last_straggler_check = time.monotonic()
        while max(len(self._exited), len(self.outcomes)) < len(self.ranks):
            for attempt, rank, message in self._launcher.poll(0.2):
                if attempt == self._id:
                    self._handle(self.ranks[rank], message, on_message)
            now = time.monotonic()
            change = self._launcher.change
            self._handle_lost_nodes()
            if self._checks_deadline and (now > self._checks_deadline or self._all_have_checked()):
                self._kill()
            if should_stop() or change:
                self._stop(now)
            if self._kill_deadline is not None:
                if now > self._kill_deadline and len(self._exited) < len(self.ranks):
                    self._on_kill_timeout()
                    return
            elif hang := self._watchdog.tick(now - last_tick):
                self._on_hang(hang, on_message)
            elif now - last_straggler_check > 0.5:
                last_straggler_check = now
                for rank, slowest in self._stragglers.check(self._watchdog.beats):
                    on_message(self.ranks[rank], slowest)
                if notice := self._outage_notices.take():
                    on_message(self.ranks[0], messages.Warned(text=notice))
            last_tick = now

    def _handle(self, info: RankInfo, message: Message, on_message: OnMessage) -> None:
        match message:
            case messages.Heartbeat():
                self._watchdog.record_heartbeat(info.rank, message)
            case messages.Frozen():
                self._watchdog.set_frozen(info.rank, message.frozen)
            case messages.Arrived():
                self.arrivals[info.rank] = message
                if len(self.arrivals) == len(self.ranks):
                    self._on_all_arrived()
            case messages.PortsClaimed():
                self._on_ports_claimed(info.rank, message.block)
            case messages.Done():
                self._watchdog.set_ended(info.rank)
                self.outcomes[info.rank] = message.outcome
            case messages.Failed():
                self._watchdog.set_ended(info.rank)
                self._stacks[info.rank] = f"{message.detail}{message.text}"
                suspect_ranks = message.suspects or [info.rank]
                facts = message.model_dump(exclude={"suspects"})
                suspects = self._places(suspect_ranks)
                self._failures.append(Failure(rank=self.ranks[suspect_ranks[0]], suspects=suspects, **facts))
                if message.cause == "device" and not message.suspects:
                    if self._checks_deadline is None:
                        self._checks_deadline = time.monotonic() + _OTHERS_CHECK_S
                else:
                    self._kill()
            case messages.Exited():
                self._on_exit(info, message)
            case _:
                if isinstance(message, messages.Training):
                    self._has_work_to_save = True
                on_message(info, message)

    def _on_all_arrived(self) -> None:
        if self.ranks[0].device == "npu":
            self._claim_ports(list({info.address: info.rank for info in self.ranks}.values()), 0)
        else:
            self._send_rendezvous(0)

    def _claim_ports(self, ranks: list[int], least: int) -> None:
        self._port_blocks = dict.fromkeys(ranks)
        self._launcher.send(messages.ClaimPorts(ranks=ranks, least=least))

    def _on_ports_claimed(self, rank: int, block: int) -> None:
        """Starts the rendezvous once all addresses have the same block of ports, or else has them claim again."""
        self._port_blocks[rank] = block
        blocks = [block for block in self._port_blocks.values() if block is not None]
        if len(blocks) < len(self._port_blocks):
            return
        if min(blocks) == max(blocks):
            self._send_rendezvous(block)
        else:
            self._claim_ports(list(self._port_blocks), max(blocks))

    def _send_rendezvous(self, port_block: int) -> None:
        """Sends every rank the address of rank 0's store, and the rank table if there is one."""
        first = self.arrivals[0]
        path = self._launcher.config.cluster.rank_table
        table = None
        if path and self.ranks[0].device == "npu":
            arrivals = [self.arrivals[info.rank] for info in self.ranks]
            slots = [(info.address, a.host_name, a.physical_id) for info, a in zip(self.ranks, arrivals, strict=True)]
            try:
                table = rank_table.align(rank_table.load(path), slots).to_json()
            except InputError as error:
                self._fail(Failure("input", f"cluster.rank_table={path}: {error}", repeats=True))
                return
        assert first.port is not None
        address = self.ranks[0].address
        self._launcher.send(messages.Meet(address=address, port=first.port, port_block=port_block, rank_table=table))

    def _on_exit(self, info: RankInfo, exited: messages.Exited) -> None:
        self._exited.add(info.rank)
        self._watchdog.set_ended(info.rank)
        step = exited.step or self._watchdog.beats[info.rank].step
        if exited.stack:
            self._stacks.setdefault(info.rank, exited.stack)
            self._failures = [replace(f, step=step) if f.rank is info else f for f in self._failures]
        if not exited.on_order and info.rank not in self.outcomes and all(f.rank is not info for f in self._failures):
            self._fail(failure_of_exit(exited, info, step))

    def _handle_lost_nodes(self) -> None:
        change = self._launcher.change
        step = self._watchdog.beats[0].step
        for node in self._nodes & self._launcher.lost_nodes.keys():
            self._nodes.remove(node)
            own = [info for info in self.ranks if info.node == node]
            self._exited.update(info.rank for info in own)
            text = f"its node was lost: {self._launcher.lost_nodes[node]}"
            # Ranks that died with it may have been reported first.
            self._failures = [f for f in self._failures if not (f.from_outside and f.rank in own)]
            self._fail(Failure("lost", text, own[0], step))
        if change and not change.planned and self._kill_deadline is None:
            self._fail(Failure("lost", change.reason, step=step))

    def _on_hang(self, hang: Hang, on_message: OnMessage) -> None:
        info = self.ranks[hang.ranks[0]]
        beat = hang.beat
        others = hang.ranks[1:]
        on_device = beat.patience == "device" and not hang.frozen
        sign = "heartbeat" if hang.silent and not on_device else f"progress in {beat.phase}"
        text = f"no {sign} for {hang.seconds:.0f} s."
        if others:
            text += f" The same goes for ranks {', '.join(map(str, others[:16]))}{', ...' if len(others) > 16 else ''}."
        is_device_fault = on_device and beat.phase == messages.OPENING and self._is_local_fault(hang.ranks)
        cause: Cause = "device" if is_device_fault else "hang"
        suspects = self._places(hang.ranks)
        failure = Failure(cause, text, info, beat.step, suspects=suspects, from_outside=hang.frozen, is_hang=True)
        if self._launcher.restarts or len(self.ranks) > 1:
            self._fail(failure)
        elif not self._hang_reported:
            # The only rank shares the driver's process, where it may be paused in a debugger.
            self._hang_reported = True
            on_message(info, messages.Warned(text=str(replace(failure, detail=self.stacks.get(0, "")))))

    def _stop(self, now: float) -> None:
        """Asks the ranks to save and end. Kills them if they have nothing to save, or take too long."""
        if not self._has_work_to_save:
            self._kill()
        elif self._stop_deadline is None:
            self._stop_deadline = now + self._recovery.stop_timeout_s
            self._launcher.send(messages.Stop())
        elif now > self._stop_deadline and self._kill_deadline is None:
            limit = self._recovery.stop_timeout_s
            self._fail(Failure("hang", f"The workers did not save within recovery.stop_timeout_s={limit:g} s."))

    def _fail(self, failure: Failure) -> None:
        self._failures.append(failure)
        self._kill()

    def _kill(self) -> None:
        if self._kill_deadline is None:
            # A killed process exits only once the device's driver has released it.
            self._kill_deadline = time.monotonic() + self._recovery.device_timeout_s
            self._launcher.kill()

    def _on_kill_timeout(self) -> None:
        """Records a failure for the ranks that have survived a kill, and drops the nodes on which none has exited."""
        left = [info for info in self.ranks if info.rank not in self._exited]
        answered = {info.node for info in self.ranks if info.rank in self._exited}
        suspects = frozenset(info.place if info.node in answered else Place(info.node) for info in left)
        text = f"Worker {left[0]} has not ended {self._recovery.device_timeout_s:g} s after it was killed."
        is_device_fault = self._is_local_fault([info.rank for info in left])
        self._failures.append(Failure("device" if is_device_fault else "lost", text, suspects=suspects))
        for node in self._nodes - answered:
            self._launcher.drop_node(node, "it does not answer")

    def _all_have_checked(self) -> bool:
        beats = enumerate(self._watchdog.beats)
        ended = self._exited | self._stacks.keys()
        return all(rank in ended or beat.phase not in ("start-up", messages.OPENING) for rank, beat in beats)

    def _is_local_fault(self, ranks: list[int]) -> bool:
        """Returns whether few enough ranks have a fault for their devices to be blamed.

        A fault on most ranks at once comes from the software, the storage or the network.
        """
        return 2 * len(ranks) <= len(self.ranks) + 1

    def _places(self, ranks: Iterable[int]) -> frozenset[Place]:
        return frozenset(self.ranks[rank].place for rank in ranks)
