"""The process that owns a node's segments. It serves them to other nodes, writes them to storage, and removes them."""

from __future__ import annotations

import threading
import time
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection

from raynpu.checkpoint.store import checkpoint_folder, shard_name
from raynpu.errors import InputError
from raynpu.snapshots.segments import SegmentFolder, checked_blocks, clear_abandoned
from raynpu.snapshots.transfer import SegmentServer
from raynpu.storage import Location
from raynpu.tracking.lease import await_lease
from raynpu.training import messages
from raynpu.training.messages import Message, decode, encode_report


def keep_segments(order: messages.OpenNode, connection: Connection) -> None:
    folder = SegmentFolder(order.folder)
    try:
        _Keeper(order, folder, connection).serve()
    except (EOFError, ConnectionError):
        # The node process has died. If the job is alive, a new keeper starts meanwhile and locks the folder too.
        time.sleep(order.linger_s)
    finally:
        folder.remove_unless_held()
    clear_abandoned()


class _Keeper:
    def __init__(self, order: messages.OpenNode, folder: SegmentFolder, connection: Connection) -> None:
        self._order, self._folder, self._connection = order, folder, connection
        self._send_lock = threading.Lock()

    def serve(self) -> None:
        self._hold()
        clear_abandoned()
        port = None
        if self._order.host:
            server = SegmentServer(self._order.host, self._folder, self._order.secret)
            threading.Thread(target=server.serve_forever, args=[60], daemon=True).start()
            port = server.server_address[1]
        self._send(messages.NodeOpened(node=self._order.node, port=port))
        while True:
            message = decode(self._connection.recv_bytes()) if self._connection.poll(1) else None
            match message:
                case messages.ListSegments(request=request):
                    segments = self._folder.segments()
                    self._send(messages.Segments(node=self._order.node, request=request, segments=segments))
                case messages.KeepSegments(tag=tag, step=step):
                    self._folder.keep_only(tag, step)
                case messages.StoreSegments() as order:
                    # The next order may drop the segments, so they are opened first.
                    opened = threading.Event()
                    threading.Thread(target=self._store, args=[order, opened], daemon=True).start()
                    opened.wait()
                case messages.CloseNode():
                    # An earlier keeper of this job may still be waiting, and holding the folder.
                    self._folder.remove()
                    return
            self._hold()

    def _hold(self) -> None:
        # Without shared memory the ranks go without snapshots, and say why.
        with suppress(OSError):
            self._folder.hold()

    def _store(self, order: messages.StoreSegments, opened: threading.Event) -> None:
        first, error = order.segments[0], None
        try:
            with ExitStack() as closing:
                try:
                    files = [closing.enter_context(self._folder.open(segment)) for segment in order.segments]
                finally:
                    opened.set()
                run = Location.parse(order.run)
                run = run.guarded(partial(await_lease, run, order.lease, order.timeout_s, lambda: False))
                for segment, file in zip(order.segments, files, strict=True):
                    target = checkpoint_folder(run, segment.step) / shard_name(segment.rank, segment.tag)
                    target.write(checked_blocks(file, segment))
        except (OSError, InputError) as problem:
            error = f"node {self._order.node}: {problem}"
        with suppress(OSError):
            self._send(messages.SegmentsStored(node=self._order.node, tag=first.tag, step=first.step, error=error))

    def _send(self, message: Message) -> None:
        with self._send_lock:
            self._connection.send_bytes(encode_report(message))
