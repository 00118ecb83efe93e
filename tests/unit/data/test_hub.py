"""Hub names, against a Hub of the test's own on loopback."""

import hashlib
import json
import re
import shutil
import threading
import types
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from raynpu import InputError
from raynpu.api import training_config
from raynpu.commands.export import export
from raynpu.data import hub
from raynpu.sources.source import open_task
from raynpu.tasks import create_task
from tests.support import runs
from tests.support.fork_server import ForkServer
from tests.support.lm.tiny import edit_json, save_model, save_tokenizer

NAME = "team/tiny"
FIRST = "a" * 40
SECOND = "b" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self, commits):
        super().__init__(("127.0.0.1", 0), Answer)
        self.commits = commits
        self.main = FIRST
        self.requests = []
        # The status that each path which holds this text gets.
        self.failures = {}


class Answer(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if status := next((status for text, status in self.server.failures.items() if text in self.path), None):
            return self.answer(status)
        listing = re.fullmatch(rf"/api/models/{NAME}/revision/(\w+)", self.path)
        if not (asked := listing or re.fullmatch(rf"/{NAME}/resolve/(\w+)/(.+)", self.path)):
            return self.answer(404, **{"X-Error-Code": "RepoNotFound"})
        commit = self.server.main if asked[1] == "main" else asked[1]
        folder = self.server.commits[commit]
        if listing:
            siblings = [{"rfilename": path.name} for path in folder.iterdir()]
            return self.answer(200, json.dumps({"id": NAME, "sha": commit, "siblings": siblings}).encode())
        if not (folder / asked[2]).exists():
            return self.answer(404, **{"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        body = (folder / asked[2]).read_bytes()
        return self.answer(200, body, ETag=f'"{hashlib.sha1(body).hexdigest()}"', **{"X-Repo-Commit": commit})

    do_HEAD = do_GET

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def commits(tmp_path_factory):
    folders = {commit: tmp_path_factory.mktemp("commit") for commit in (FIRST, SECOND)}
    for commit, deviation in ((FIRST, 0.1), (SECOND, 0.2)):
        model = save_model(tmp_path_factory.mktemp("whole"), "llama", vocab_size=300, initializer_range=deviation)
        model.save_pretrained(folders[commit], max_shard_size="60KB")
        save_tokenizer(folders[commit])
    edit_json(folders[SECOND] / "tokenizer.json", normalizer={"type": "Lowercase"})
    return folders


@pytest.fixture
def server(commits, tmp_path, monkeypatch):
    with Hub(commits) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        server.env = {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
        monkeypatch.setenv("RAYNPU_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_TOKEN", "none")
        constants = huggingface_hub.constants
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr("huggingface_hub.utils._http.time", types.SimpleNamespace(sleep=lambda seconds: None))
        hub.forget_commits()
        yield server
        server.shutdown()
    hub.forget_commits()


def embeddings(name):
    source, task = open_task(name, ["data.seq_len=8"])
    return source.weights(task)["model.embed_tokens.weight"]


def published(folder):
    file = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]["model.embed_tokens.weight"]
    return load_file(folder / file)["model.embed_tokens.weight"]


@pytest.mark.parametrize("failures", [{}, {"/api/": 404}], ids=["the Hub", "a mirror without listings"])
def test_a_pinned_name_costs_no_request_once_it_is_on_the_node(server, failures):
    server.failures = failures
    assert embeddings(NAME).equal(published(server.commits[FIRST]))
    assert sum("/main/" in path for path in server.requests) <= 2
    assert sum(path.startswith("/api/models") for path in server.requests) == 1
    server.main = SECOND
    server.requests.clear()
    hub.forget_commits()
    assert embeddings(f"{NAME}@{FIRST}").equal(published(server.commits[FIRST])) and not server.requests
    assert embeddings(NAME).equal(published(server.commits[SECOND]))


@pytest.mark.parametrize("path", ["/", "tokenizer.json", "generation_config", "index.json", "model-00002"])
def test_a_rate_limit_is_reported_as_that_and_leaves_nothing_out(server, path):
    server.failures = {path: 429}
    with pytest.raises(InputError, match=r"^The Hugging Face Hub limits the rate.*429"):
        embeddings(NAME)
    server.failures = {}
    assert embeddings(NAME).equal(published(server.commits[FIRST]))


def test_an_unknown_name_and_no_network_are_told_apart_and_the_cache_serves(server, tmp_path):
    with pytest.raises(InputError, match=r"does not give it \(HTTP 404\)"):
        embeddings("team/other")
    embeddings(NAME)
    server.shutdown()
    server.server_close()
    hub.forget_commits()
    # As if transformers had filled the cache.
    shutil.rmtree(tmp_path / "cache/hub")
    assert embeddings(NAME).equal(published(server.commits[FIRST]))
    with pytest.raises(InputError, match="the Hugging Face Hub cannot be reached"):
        embeddings("team/other")


@pytest.mark.slow
@pytest.mark.thorough
def test_ranks_and_resumes_keep_the_commit_that_the_run_began_with(server, tmp_path):
    forks = ForkServer(env=server.env, models=False)
    train = runs.Trainer(forks, tmp_path / "runs")
    options = [{"data": runs.TINY_LM["data"], "eval.enabled": False, "schedule.name": "constant"}, "model.lora.rank=2"]
    options += [f"train.init_from={NAME}", f"data.tokenizer={NAME}", "train.batch_size=2"]
    try:
        run = train(*options, "train.steps=1", workers=2)
        # A HEAD and a GET for each file.
        assert max(map(server.requests.count, server.requests)) == 2
        server.main = SECOND
        shutil.rmtree(tmp_path / "hub")
        server.requests.clear()
        train(*options, "train.steps=2", workers=2)
    finally:
        forks.end()
    assert all(FIRST in path for path in server.requests if NAME in path)
    assert json.loads((run.folder / "source/origin.json").read_text())["model"] == f"{NAME}@{FIRST}"
    merged = load_file(run.folder / "model/model.safetensors")["model.embed_tokens.weight"]
    assert torch.equal(merged, published(server.commits[FIRST]))
    export(str(run.folder), str(tmp_path / "adapter"), [], None, adapter=True)
    stated = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (stated["base_model_name_or_path"], stated["revision"]) == (NAME, FIRST)


def test_a_timm_encoder_is_pinned_and_costs_no_request_once_it_is_on_the_node(server, tmp_path, monkeypatch):
    monkeypatch.setitem(globals(), "NAME", "timm/test_efficientnet.r160_in1k")
    server.commits = {commit: tmp_path / commit for commit in (FIRST, SECOND)}
    stems = {}
    for commit, folder in server.commits.items():
        weights = timm.create_model("test_efficientnet").state_dict()
        folder.mkdir()
        save_file(weights, folder / "model.safetensors")
        (folder / "config.json").write_text("{}")
        stems[commit] = weights["conv_stem.weight"]
    model = {"encoder": "test_efficientnet", "pretrained": True}
    config = training_config([{"task": "segmentation", "model": model, "data.layout": "shapes"}])
    pinned = create_task(config).model_spec.pinned(config)
    server.main = SECOND
    for is_first_on_its_node in (True, False):
        hub.forget_commits()
        server.requests.clear()
        built = create_task(pinned).build_model().state_dict()
        assert next(each for name, each in built.items() if name.endswith("conv_stem.weight")).equal(stems[FIRST])
        assert bool(server.requests) == is_first_on_its_node
