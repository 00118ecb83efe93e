"""Local ranks that are forked from one process with the imports done, which spares each test those seconds."""

import gc
import importlib
import json
import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from raynpu.config.environment import hidden_module

_FOR_ANY_DEVICE = ["raynpu.training.session", "raynpu.engines.ddp", "raynpu.engines.fsdp", "torch._dynamo"]
_FOR_ANY_DEVICE += ["torch.distributed.fsdp", "torch.distributed.tensor.parallel"]
# These ask an NPU's runtime how many devices there are, and a fork goes on believing that whatever its mask says.
_MODELS = ["raynpu.tasks.lm.task", "raynpu.tasks.segmentation.task", "matplotlib.figure", "deepspeed", "peft"]
_MODELS += [f"transformers.models.{name}.modeling_{name}" for name in ("gpt_neox", "llama", "gpt2")]


class ForkServer:
    def __init__(self, device="cpu", env=None, models=True):
        self.device = device
        # The ranks that start from now on get these too.
        self.variables = {}
        self._socket, theirs = socket.socketpair()
        modules = _FOR_ANY_DEVICE + ["torch_npu"] * (device == "npu") + (_MODELS if models else [])
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno()), device, *modules],
                pass_fds=[theirs.fileno()],
                env=os.environ | (env or {}),
                cwd=Path(__file__).parents[2],
                stdin=subprocess.DEVNULL,
                stdout=2,
                start_new_session=True,
            )

    def start_rank(self, pipe, trace):
        """Stands for `raynpu.launch.local.start_rank`."""
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._socket, [json.dumps(self.variables).encode()], [pipe, trace, theirs.fileno()])
        return _Forked(ours)

    def end(self):
        self._socket.close()
        self.process.kill()
        self.process.wait()


class _Forked:
    def __init__(self, news):
        self._news = news
        self.pid = self._number()

    def wait(self, timeout):
        with self._news:
            return self._number()

    def _number(self):
        return int(self._news.recv(12, socket.MSG_WAITALL))


def _serve(requests, device, modules):
    from raynpu.launch.local_rank import serve
    from raynpu.training.worker import dedicate_process

    dedicate_process(device)
    for module in modules:
        # DeepSpeed would bring MLflow along.
        with hidden_module("mlflow"):
            importlib.import_module(module)
    gc.freeze()
    news = {}

    def reap():
        for pid in list(news):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                with news.pop(pid) as line, suppress(OSError):
                    line.send(b"%12d" % os.waitstatus_to_exitcode(status))

    while True:
        reap()
        requests.settimeout(0.01 if news else None)
        try:
            variables, descriptors, *_ = socket.recv_fds(requests, 1 << 16, 3)
        except TimeoutError:
            continue
        if not descriptors:
            return
        pipe, trace, line = descriptors
        if not (pid := os.fork()):
            os.setsid()
            os.environ.update(json.loads(variables))
            sys.modules["numpy"].random.seed()
            serve(pipe, trace)
        os.close(pipe)
        os.close(trace)
        news[pid] = socket.socket(fileno=line)
        news[pid].send(b"%12d" % pid)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2], sys.argv[3:])
