"""Real Ray clusters, MLflow servers and S3 servers on loopback. Each is ended by its process ids."""

import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import urllib.parse
import urllib.request
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil

from raynpu.launch.ray.connection import WITHOUT_MONITORING
from tests.support.runs import background, descendants, kill_tree, wait_until

BIN = Path(sys.executable).parent
# The `ray` command. The setting that keeps Ray on loopback also makes it refuse to add nodes, so that check is lifted.
_RAY = """
import types, ray.scripts.scripts as cli
cli.ray_constants = types.SimpleNamespace(**vars(cli.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
cli.main()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def answers(url):
    with suppress(OSError), urllib.request.urlopen(url, timeout=2):
        return True
    return False


@contextmanager
def mlflow_server(folder, port):
    store = ["--backend-store-uri", f"sqlite:///{folder}/server.db", "--artifacts-destination", f"{folder}/artifacts"]
    command = [BIN / "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1", *store]
    quiet = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    with background(command, Path(folder, "server.log"), quiet) as server:
        wait_until(lambda: answers(f"http://127.0.0.1:{port}/health"), "MLflow to start", server)
        yield server


@contextmanager
def suspended(pid):
    """The server's port stays open, and nothing answers."""
    family = [psutil.Process(pid), *descendants(pid)]
    for process in family:
        process.suspend()
    try:
        yield
    finally:
        for process in family:
            process.resume()


@contextmanager
def s3_server(folder, bucket):
    with s3_process(folder, bucket) as (endpoint, _):
        yield endpoint


@contextmanager
def s3_process(folder, bucket):
    port = free_port()
    with background([BIN / "moto_server", "-H", "127.0.0.1", "-p", str(port)], Path(folder, "s3.log")) as server:
        wait_until(lambda: answers(f"http://127.0.0.1:{port}/moto-api/"), "S3 to start", server)
        urllib.request.urlopen(urllib.request.Request(f"http://127.0.0.1:{port}/{bucket}", method="PUT")).close()
        yield f"127.0.0.1:{port}", server


class Gateway(ThreadingHTTPServer):
    """Passes reads on to a server, and lists them. `fault(path, byte_range)` may give a status, "drop" or "cut"."""

    request_queue_size = 256

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.upstream = upstream
        self.endpoint = f"127.0.0.1:{self.server_port}"
        self.requests = []
        self.bytes_sent = 0
        self.fault = lambda path, byte_range: None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Forwarder(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers["Range"]))
        fault = self.server.fault(self.path, self.headers["Range"])
        if isinstance(fault, int):
            self.send_error(fault)
        elif fault != "drop":
            with suppress(OSError), closing(HTTPConnection(self.server.upstream)) as upstream:
                upstream.request(self.command, self.path, headers=dict(self.headers))
                answer = upstream.getresponse()
                body = answer.read()
                self.server.bytes_sent += len(body)
                self.send_response_only(answer.status)
                for name, value in answer.getheaders():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass


class RayCluster(ExitStack):
    """A head from `ray start`, with Ray's default token authentication. `env` lets a command reach it."""

    def __init__(self, *head_arguments, env=None, dashboard=False, cwd=None, port=None, metrics=False):
        super().__init__()
        # Ray's socket paths must be short.
        self.folder = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))
        self.callback(shutil.rmtree, self.folder, ignore_errors=True)
        self.nodes = []
        port = port or free_port()
        self.address = f"127.0.0.1:{port}"
        self.dashboard = f"http://127.0.0.1:{free_port()}"
        self.env = {
            "RAY_TMPDIR": str(self.folder),
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        }
        options = [f"--include-dashboard={dashboard}", f"--dashboard-port={self.dashboard.rpartition(':')[2]}"]
        self.metrics = f"http://127.0.0.1:{free_port()}/metrics" if metrics else None
        options += [f"--metrics-export-port={urllib.parse.urlsplit(self.metrics).port}"] if metrics else []
        # A lost node is noticed in seconds, yet a busy one is not taken for lost.
        health = {"health_check_period_ms": 1000, "health_check_failure_threshold": 3, "health_check_timeout_ms": 30000}
        try:
            self.head = self._start(
                ["--head", f"--port={port}", f"--system-config={json.dumps(health)}", *options, *head_arguments],
                env,
                cwd,
            )
        except BaseException:
            self.close()
            raise
        self.env["RAY_ADDRESS"] = self.address

    def add_node(self, *arguments, env=None, prefix=()):
        self.nodes.append(self._start([f"--address={self.address}", *arguments], env, None, prefix))
        return self.nodes[-1]

    def python(self, script, *arguments):
        command = [sys.executable, "-c", script, *arguments]
        done = subprocess.run(command, env=os.environ | self.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    def read(self, url):
        request = urllib.request.Request(url, headers={"Authorization": f"Bearer {self.env['RAY_AUTH_TOKEN']}"})
        with urllib.request.urlopen(request) as answer:
            return answer.read().decode()

    def drain(self, node_prefix):
        script = """
import sys, time, ray
from ray.core.generated.autoscaler_pb2 import DrainNodeReason
ray.init()
(node,) = [node["NodeID"] for node in ray.nodes() if node["NodeID"].startswith(sys.argv[1])]
client, deadline_ms = ray._private.worker.global_worker.gcs_client, int(time.time() + 300) * 1000
assert client.drain_node(node, DrainNodeReason.DRAIN_NODE_REASON_PREEMPTION, "test", deadline_ms)[0]
"""
        self.python(script, node_prefix)

    def _start(self, arguments, env, cwd, prefix=()):
        log = self.folder / f"node-{secrets.token_hex(4)}.log"
        ports = ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
        command = [
            *prefix,
            sys.executable,
            "-c",
            _RAY,
            "start",
            "--block",
            "--include-log-monitor=false",
            "--object-store-memory=100000000",
            *ports,
            *arguments,
        ]
        # Few tests read Ray's metrics, and its workers must not wait behind another test's processes.
        variables = self.env | ({} if self.metrics else WITHOUT_MONITORING) | {"RAY_worker_niceness": "0"}
        variables |= {"PYTHONUNBUFFERED": "1"} | (env or {})
        node = self.enter_context(background(command, log, variables, cwd=cwd, start_new_session=True))
        wait_until(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None, "Ray to start")
        assert node.poll() is None, log.read_text()
        return node


def raylet_of(pid):
    return next(parent for parent in psutil.Process(pid).parents() if parent.name() == "raylet")


def lose_node_of(pid):
    kill_tree(raylet_of(pid).pid)


def actors_beside(pid):
    return actors_below(raylet_of(pid).pid)


def actors_below(pid):
    """The processes of a Ray node that work for a job, each with its title."""
    titles = {}
    for process in descendants(pid):
        with suppress(psutil.Error):
            titles[process] = "".join(process.cmdline()[:1])
    of_a_job = re.compile("ray::(?!IDLE|DashboardAgent|RuntimeEnvAgent)")
    return {process: title for process, title in titles.items() if of_a_job.match(title)}


def keeper_beside(pid):
    return next(each for each, title in actors_beside(pid).items() if title.startswith(("ray::Keeper", "ray::Coord")))


def npus(count):
    return ["--num-cpus=1", f"--resources={json.dumps({'NPU': count})}"]
