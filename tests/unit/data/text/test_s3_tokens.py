"""Token files on a real S3 server: the same numbers as from a disk, whatever befalls the store or the cache."""

import os
import shutil
import struct
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from raynpu import InputError
from raynpu.config.schema import EvalConfig, RecoveryConfig
from raynpu.data.batch_layout import BatchLayout
from raynpu.data.loader import Batches
from raynpu.data.order import sample_at
from raynpu.data.remote.array import RemoteArray
from raynpu.data.remote.block_cache import BLOCK_BYTES
from raynpu.data.text import windows
from raynpu.data.text.corpus import Splits
from raynpu.data.text.schema import Corpus, DataConfig, names_of
from raynpu.data.text.tokenizing.tokenizer import load_tokenizer
from raynpu.driver.recovery.attempt import Attempt
from raynpu.driver.recovery.watchdog import Watchdog
from raynpu.errors import Interrupted, RunFailed
from raynpu.storage import Location
from raynpu.training.job import Job
from raynpu.training.messages import Heartbeat
from tests.support import services
from tests.support.runs import TINY_LM, wait_until

pytestmark = pytest.mark.slow
SECRET = "hush0hush"
STEPS = 8
BATCH = 4
SEQ_LEN = 16
RUN = {"train": {"steps": STEPS, "batch_size": BATCH}, "run.seed": 0, "eval.max_samples": 4}
# No sample is cached, and a wait of 2 s would be a hang.
EXPOSED = {"data.cache_gb": 1e-9, "recovery.hang_timeout_s": 2}


class Store:
    def __init__(self, folder, endpoint, server, gateway):
        self.folder = folder
        self.endpoint = endpoint
        self.server = server
        self.gateway = gateway
        self.tokens = {}
        self.starts = {}

    def address(self, key, endpoint=None):
        options = f"endpoint_override={endpoint or self.gateway.endpoint}&scheme=http&region=us-east-1"
        return f"s3://user:{SECRET}@bucket/{key}?{options}"

    def upload(self, key, content):
        Location.parse(self.address(key, self.endpoint)).write([content])

    def add(self, name, sequences, seed):
        """A pair by Megatron's layout, here and on the disk. Some sequences are empty, and some documents have many."""
        random = np.random.default_rng(seed)
        lengths = np.random.default_rng(sequences).integers(0, 60, sequences)
        offsets = np.cumsum(lengths) - lengths
        firsts = np.flatnonzero((random.random(sequences) < 0.7) | (offsets == 0))
        self.tokens[name] = random.integers(0, 256, lengths.sum())
        self.starts[name] = np.unique(offsets[firsts])
        header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, sequences, len(firsts) + 1)
        columns = lengths.astype("<i4"), 2 * offsets.astype("<i8"), np.append(firsts, sequences).astype("<i8")
        files = {".idx": header + b"".join(map(bytes, columns)), ".bin": self.tokens[name].astype("<u2").tobytes()}
        for end, content in files.items():
            (self.folder / f"{name}{end}").write_bytes(content)
            self.upload(name + end, content)

    def on_disk(self, name):
        return str(self.folder / name)

    def data(self, path_of):
        return {"data": {"train": path_of("web"), "val": path_of("held")}}


@pytest.fixture(scope="module")
def module_store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    with services.s3_process(folder, "bucket") as (endpoint, server), services.Gateway(endpoint) as gateway:
        store = Store(folder, endpoint, server, gateway)
        for seed, (name, sequences) in enumerate({"web": 30_000, "code": 300, "held": 200}.items()):
            store.add(name, sequences, seed)
        yield store


@pytest.fixture
def store(module_store, warm_forks, tmp_path, monkeypatch):
    # The forks has started by now, so ranks keep the session's cache.
    monkeypatch.setenv("RAYNPU_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    gateway = module_store.gateway
    gateway.requests = []
    gateway.bytes_sent = 0
    gateway.fault = lambda path, byte_range: None
    return module_store


@pytest.fixture(scope="module")
def from_disk(module_train, module_store):
    return module_train(TINY_LM, RUN, module_store.data(module_store.on_disk), name="disk", workers=2)


def splits_of(path, keys=None, **settings):
    data = DataConfig(train=path, split="1", seq_len=SEQ_LEN, **settings)
    splits = Splits(data, EvalConfig(), load_tokenizer("bytes"), 256)
    splits.keys = dict(keys or {})
    return splits


def window_of(store, name, index):
    return store.tokens[name][index * SEQ_LEN : (index + 1) * SEQ_LEN + 1].tolist()


def test_samples_document_starts_and_digests_are_those_of_the_pair(store):
    remote, local = (
        splits_of(path, document_mask=True).get("train") for path in (store.address("web.bin"), store.on_disk("web"))
    )
    assert (remote.fingerprint(), remote.digest(), len(remote)) == (local.fingerprint(), local.digest(), len(local))
    starts = store.starts["web"]
    for index in [0, len(remote) - 1, *range(1, len(remote), 101)]:
        sample = remote[index]
        first = index * SEQ_LEN
        assert [*sample.inputs, sample.targets[-1]] == window_of(store, "web", index)
        assert sample.starts.tolist() == (starts[(starts >= first) & (starts < first + SEQ_LEN)] - first).tolist()


@pytest.mark.parametrize(("lengths", "most_reads"), [("like web pages", 2), ("mostly empty", 2), ("one giant", 24)])
def test_a_search_of_a_large_index_takes_few_reads(lengths, most_reads):
    random = np.random.default_rng(0)
    reads = []
    steps = random.lognormal(6, 1.2, 4_000_000).astype(np.int64)
    steps *= random.random(len(steps)) < (0.1 if lengths == "mostly empty" else 1)
    steps[1_234_567] += 10**13 * (lengths == "one giant")
    items = np.cumsum(steps)
    array = RemoteArray(lambda a, b: reads.append(a) or items.view("u1")[a:b].tobytes(), items.dtype, 0, len(items))
    places = [0, -1, *random.integers(0, len(items), 500), *range(1_230_000, 1_240_000, 500)]
    values = [int(items[place]) + shift for place in places for shift in (-1, 0, 1)]
    assert [array.bisect_left(value) for value in values] == np.searchsorted(items, values).tolist()
    costs = []
    for value in values:
        reads.clear()
        array.bisect_left(value)
        costs.append(len(reads))
    assert np.mean(costs) <= 2 and np.quantile(costs, 0.9) <= most_reads and max(costs) <= 24


def test_start_up_and_a_sample_read_a_bounded_amount(store, monkeypatch):
    monkeypatch.setattr(windows, "_MOST_TOKENS_TO_DIGEST", 1000)
    gateway = store.gateway
    address = store.address("web")
    driver = splits_of(address, cache_gb=1e-9)
    driver.check(["train"])
    driver.get("train").digest()
    assert len(gateway.requests) < 330
    gateway.requests = []
    gateway.bytes_sent = 0
    samples = splits_of(address, driver.keys, cache_gb=1e-9).get("train")
    samples.fingerprint()
    assert len(gateway.requests) < 70 and gateway.bytes_sent < 70 * 2 * BLOCK_BYTES
    gateway.requests = []
    gateway.bytes_sent = 0
    assert samples[999].tolist() == window_of(store, "web", 999)
    assert (len(gateway.requests), gateway.bytes_sent) == (1, BLOCK_BYTES)


def test_the_samples_of_a_step_are_fetched_together(store):
    samples = splits_of([store.address("code"), store.address("held")], cache_gb=1e-9, outage_timeout_s=5).get("train")
    all_have_asked = threading.Barrier(8)

    def answer_only_when_all_have_asked(path, byte_range):
        all_have_asked.wait(30)

    store.gateway.fault = answer_only_when_all_have_asked
    micro_batches = Batches(samples, list, BatchLayout(8, 1, 1), 0, seed=1)[0]
    assert [len(micro_batch.data) for micro_batch in micro_batches] == [1] * 8


@pytest.mark.thorough
def test_the_cache_is_shared_and_survives_damage_deletion_and_a_full_disk(store, tmp_path, monkeypatch, caplog):
    cache = tmp_path / "cache/s3-blocks"
    gateway = store.gateway
    address = store.address("code")

    def requests_to_read_all():
        tokens = splits_of(address, cache_gb=0.001).get("train").tokens
        gateway.requests.clear()
        assert np.array_equal(tokens, store.tokens["code"])
        return len(gateway.requests)

    assert [requests_to_read_all(), requests_to_read_all()] == [1, 0]
    # As a kill leaves a block whose checksum and first half were written.
    content = cache.read_bytes()
    middle = content.index(store.tokens["code"][1000:1020].astype("<u2").tobytes())
    cache.write_bytes(content[:middle] + bytes(40) + content[middle + 40 :])
    assert [requests_to_read_all(), requests_to_read_all()] == [1, 0]
    shutil.rmtree(cache.parent)
    assert [requests_to_read_all(), requests_to_read_all()] == [1, 0]
    cache.unlink()
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1 << 20))
        assert requests_to_read_all() == 1 and not cache.exists() and "nearly full" in caplog.text
    cache.symlink_to("/dev/full")
    assert [requests_to_read_all(), requests_to_read_all()] == [1, 1] and "No space left" in caplog.text


def test_processes_that_fight_over_a_small_cache_read_the_right_tokens(store, tmp_path):
    cache = tmp_path / "cache/s3-blocks"
    limit = 50_000
    splits_of(store.address("web")).get("train").digest()
    assert cache.stat().st_size > limit
    samples = splits_of(store.address("web"), cache_gb=limit / 1e9).get("train")
    children = []
    for child in range(3):
        if pid := os.fork():
            children.append(pid)
            continue
        try:
            indices = np.random.default_rng(child).integers(0, 3000, 60).tolist()
            os._exit(any(samples[index].tolist() != window_of(store, "web", index) for index in indices))
        finally:
            os._exit(2)
    assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0, 0]
    assert [path.name for path in cache.parent.iterdir()] == [cache.name] and cache.stat().st_size <= limit


def test_a_replaced_object_is_noticed_and_never_mixed_with_the_cached_one(store):
    store.add("moving", 300, seed=1)
    address = store.address("moving")
    earlier = window_of(store, "moving", 0)
    driver = splits_of(address)
    samples = driver.get("train")
    assert samples[0].tolist() == earlier
    store.upload("moving.bin", (255 - store.tokens["moving"]).astype("<u2").tobytes())
    with pytest.raises(InputError, match=r"moving\.bin has changed since this job began"):
        samples[len(samples) - 1]
    with pytest.raises(InputError, match="moving has changed since this job began"):
        splits_of(address, driver.keys).get("train")
    assert splits_of(address).get("train")[0].tolist() == [255 - token for token in earlier]


@pytest.mark.parametrize("fault", [503, "drop", "cut"])
def test_a_request_that_fails_is_repeated(store, fault):
    samples = splits_of(store.address("code")).get("train")
    faults = [fault, fault]
    store.gateway.fault = lambda path, byte_range: faults.pop() if faults else None
    assert samples[3].tolist() == window_of(store, "code", 3) and not faults


def test_bad_addresses_are_refused_without_a_retry_and_without_the_secret(store):
    def refusal(address, kind=InputError):
        store.gateway.requests.clear()
        with pytest.raises(kind) as caught:
            splits_of(address, outage_timeout_s=1).check(["train"])
        assert "hush" not in str(caught.value) and len(set(store.gateway.requests)) == len(store.gateway.requests)
        return str(caught.value)

    store.upload("raw.jsonl", b'{"text": "raw"}\n')
    store.upload("cut.idx", (store.folder / "code.idx").read_bytes())
    store.upload("cut.bin", b"\0\0")
    assert "s3://bucket/absent.idx does not exist" in refusal(store.address("absent"))
    assert "must be a token file" in refusal(store.address("raw.jsonl"))
    assert "is a glob" in refusal(store.address("shard-*.bin"))
    assert "s3://bucket/cut.bin is truncated" in refusal(store.address("cut"))
    assert "unknown option endpoint." in refusal(store.address("web") + "&endpoint=x")
    assert "%2F" in refusal(store.address("web").replace(SECRET, "hush/hush"))
    assert "cannot be read" in refusal(store.address("web", f"127.0.0.1:{services.free_port()}"), RunFailed)

    def check_credentials_after(requests):
        url = f"http://{store.endpoint}/moto-api/reset-auth"
        headers = {"Content-Type": "text/plain"}
        urllib.request.urlopen(urllib.request.Request(url, requests, headers)).close()

    check_credentials_after(b"0")
    try:
        assert "refuses to read s3://bucket/web.idx (HTTP 403" in refusal(store.address("web"))
    finally:
        check_credentials_after(b"inf")


def test_credentials_may_come_from_the_environment_and_names_come_from_the_key(store, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "user")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    samples = splits_of(store.address("code").replace(f"user:{SECRET}@", "")).get("train")
    assert samples[0].tolist() == window_of(store, "code", 0)
    assert names_of([Corpus(path=store.address("web") + "&tls_ca_file_path=/etc/ca.pem")]) == ["web"]


def test_a_run_that_moves_from_the_disk_to_s3_has_the_same_losses_and_stores_no_secret(train, store, capfd):
    def layers(path_of):
        corpora = [{"path": path_of("held"), "weight": 2}, {"path": path_of("code"), "weight": 1}]
        return TINY_LM, RUN, {"data": {"train": corpora, "document_mask": True}, "checkpoint.at": [4]}

    whole = train(*layers(store.on_disk), name="whole", workers=2)
    shutil.copytree(whole.folder, train.run().folder)
    shutil.rmtree(train.run().checkpoint(STEPS))
    moved = train(*layers(store.address), workers=2)
    assert [event["step"] for event in moved.events("resumed")] == [4]
    assert moved.curve() == whole.curve() and moved.curve("val/loss/code") == whole.curve("val/loss/code") != {}
    assert all(moved.weights()[name].equal(weight) for name, weight in whole.weights().items())
    assert not any(SECRET.encode() in content for content in moved.files().values())
    assert SECRET not in "".join(capfd.readouterr())


def is_read_for_step_7(store):
    """Matches the request for one sample, and so that of one rank."""
    sample = sample_at(6 * BATCH + 3, (len(store.tokens["web"]) - 1) // SEQ_LEN, 0)
    first = 2 * sample * SEQ_LEN // BLOCK_BYTES * BLOCK_BYTES
    request = "/bucket/web.bin", f"bytes={first}-{first + BLOCK_BYTES - 1}"
    return lambda *asked: asked == request


def notices(run):
    return [event["text"] for event in run.events("warning") if "for data" in event["text"]]


@contextmanager
def meanwhile(function):
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(function)
        yield
        result.result()


@pytest.mark.parametrize(
    ("case", "loader_workers"),
    [
        pytest.param("one rank is dropped", 0, marks=pytest.mark.thorough),
        ("the server freezes", 1),
        pytest.param("in evaluation", 0, marks=pytest.mark.thorough),
    ],
)
@pytest.mark.thorough
def test_an_outage_delays_the_step_and_is_no_hang(train, store, from_disk, case, loader_workers):
    run = train.run()
    began = threading.Event()
    ended = threading.Event()
    is_the_one = is_read_for_step_7(store)
    is_frozen = threading.Event()

    def fault(path, byte_range):
        is_evaluating = case == "in evaluation" and path == "/bucket/held.bin" and run.events("job_started")
        if ended.is_set() or not (is_evaluating if case == "in evaluation" else is_the_one(path, byte_range)):
            return None
        began.set()
        if case == "the server freezes":
            is_frozen.wait(60)
            return None
        return "drop"

    def end_the_outage_once_it_is_told():
        assert began.wait(120)
        try:
            with services.suspended(store.server.pid) if case == "the server freezes" else nullcontext():
                is_frozen.set()
                wait_until(lambda: notices(run) or run.events("failure"), "the notice", timeout_s=60)
                time.sleep(1)
                assert run.last_step >= 2 and not run.curve("val/loss")
        finally:
            ended.set()

    store.gateway.fault = fault
    with meanwhile(end_the_outage_once_it_is_told):
        train(TINY_LM, RUN, EXPOSED, store.data(store.address), {"train.loader_workers": loader_workers}, workers=2)
    assert not run.events("failure") and not run.events("restarting")
    assert "waiting for data" in notices(run)[0] and ".bin cannot be read" in notices(run)[0]
    assert (run.curve(), run.curve("val/loss")) == (from_disk.curve(), from_disk.curve("val/loss"))


@pytest.mark.thorough
def test_an_outage_ends_the_job_at_its_limit_or_on_request_and_the_run_resumes(train, store, from_disk, monkeypatch):
    run = train.run()
    is_the_one = is_read_for_step_7(store)
    layers = TINY_LM, RUN, EXPOSED, store.data(store.address), {"checkpoint.every": 2}
    store.gateway.fault = lambda *asked: 503 if is_the_one(*asked) else None
    with pytest.raises(RunFailed, match=r"(?s)^s3://bucket/web.bin .*HTTP 503.*outage_timeout_s=2 s.* to resume from"):
        train(*layers, {"data.outage_timeout_s": 2, "train.loader_workers": 1}, workers=2)
    earlier = len(notices(run))
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match=r"(?s)cannot be read.* to resume from"):
        patch.setattr("raynpu.driver.job.stop_requests", lambda: nullcontext(lambda: len(notices(run)) > earlier))
        train(*layers, {"data.outage_timeout_s": 3600, "train.loader_workers": 0}, workers=2)
    assert [event["cause"] for event in run.events("failure")] == ["outage", "outage"]
    assert not run.events("restarting") and not run.events("suspected")
    store.gateway.fault = lambda *asked: None
    assert train(*layers, workers=2).curve() == from_disk.curve()


def collective_timeout(worker):
    return {"seconds": worker.world._timeout.total_seconds()}


def test_collectives_outlast_an_outage(train, store):
    config = train.config(TINY_LM, store.data(store.address), {"data.outage_timeout_s": 7200})
    with train.launcher(config) as launcher:
        launcher.request()
        ranks = launcher.await_ranks(print, lambda: False)
        attempt = Attempt(launcher, ranks, Job(f"{__name__}:collective_timeout", config.plain(), {}))
        attempt.run(lambda info, message: None, lambda: False)
    assert attempt.outcomes[0]["seconds"] > 7200


@pytest.mark.parametrize("then", ["the outage ends", "the rank falls silent", "the other rank is frozen"])
def test_the_watchdog_finds_a_hang_that_follows_an_outage(then):
    watchdog = Watchdog(2, RecoveryConfig(hang_timeout_s=5))

    def hang_within(seconds, outage, beating=(0, 1)):
        for _ in range(seconds):
            for rank in beating:
                watchdog.record_heartbeat(rank, Heartbeat(mark=9, patience="step", outage=outage if rank else None))
            if hang := watchdog.tick(1):
                return hang
        return None

    assert hang_within(100, "S3 is away") is None
    if then == "the outage ends":
        assert hang_within(4, None) is None and hang_within(3, None)
    elif then == "the rank falls silent":
        assert hang_within(20, "S3 is away", beating=[0]).ranks == [1]
    else:
        watchdog.set_frozen(0, True)
        assert hang_within(7, "S3 is away", beating=[1]).ranks == [0]
