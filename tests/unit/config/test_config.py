"""Merging and checking configs, as people write them."""

import pytest

from raynpu import InputError
from raynpu.config.loading import load_config
from raynpu.config.text import dump_yaml
from raynpu.redaction import redact
from raynpu.tasks import section_types


def load(*layers, **options):
    return load_config(layers, section_types, **options)


@pytest.fixture
def write(tmp_path):
    def write(content, name="config.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(tmp_path / name)

    return write


def test_files_merge_from_left_to_right_and_overrides_come_last(write):
    first = write("train: {steps: 5, batch_size: 6}\noptimizer: {lr: 1e-4}", "a.yaml")
    config = load("train.steps=9", first, write("train: {steps: 7, grad_clip: null}", "b.yaml"))
    assert (config.train.steps, config.train.batch_size, config.train.grad_clip) == (9, 6, None)
    assert config.optimizer.lr == load("optimizer.lr=1e-4").optimizer.lr == 0.0001


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbftrain:\r\n  steps: 1000\r\n  batch_size: 8\r\n",
        b"---\ntrain.batch_size: 8\nengine:\n  # name: deepspeed\n",
        b"train: {steps: 1e3, batch_size: '8'}",
        b"train: {steps: 1_000, batch_size: 08}",
        b'{"train": {"batch_size": 8}}',
    ],
)
def test_other_spellings_give_the_same_config(write, content):
    assert load(write(content)) == load("train.batch_size=8")


@pytest.mark.parametrize(
    "text", ["007", "1e5", "true", "2026-12-25", "a: b", "${oc.env:HOME}", "50% #1", "x=y", "训练"]
)
def test_text_stays_text(write, text):
    config = load(f"run.name={text}")
    assert config.run.name == text
    assert load(write(dump_yaml(config.plain()))) == config


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("train.stpes=5", "Unknown key train.stpes. Did you mean train.steps?"),
        ("optimiser.lr=1", "Unknown key optimiser.lr. Did you mean optimizer.lr?"),
        ("optimizer.learning_rate=1", "Did you mean optimizer.lr?"),
        ("train.lr=1", "Did you mean optimizer.lr?"),
        ("data.seqlen=8", "Did you mean data.seq_len?"),
        ("optimizer.momentum=0.9", "optimizer.momentum does not apply to this optimizer.name"),
        ("optimizer.lr=fast", "optimizer.lr should be a valid number; it is 'fast'"),
        ("optimizer.lr=.nan", "optimizer.lr should be a finite number"),
        ("optimizer.name=lion", "optimizer.name: 'lion' is not one of"),
        ("train.steps=0", "train.steps should be greater than 0"),
        ("train.steps=true", "train.steps should be a number"),
        ("train=5", "train should hold `key: value` lines"),
        ("cluster.workers=[4,2]", "must be [min, max]"),
        ("cluster.workers=many", "cluster.workers should be 'auto'"),
        ("cluster.device=ascend", "cluster.device should be 'auto', 'npu', 'cuda' or 'cpu'"),
        ("run.name=../up", "run.name must be a folder name"),
        ("data.split=1,x", "data.split must be up to three weights"),
        ("task=lm2", "Did you mean lm?"),
        ("task=os:system", "no subclass of raynpu.Task"),
        ("steps", "neither a config file nor a key=value override"),
        ("missing.yaml", "Cannot read missing.yaml"),
    ],
)
def test_a_mistake_is_named(override, said):
    with pytest.raises(InputError) as caught:
        load(override)
    assert said in str(caught.value)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("", "is empty"),
        ("task:\xa0lm\ntrain: {}", "no-break space"),
        ("- a\n- b", "must hold `key: value` lines"),
        ("train:\n\tsteps: 5", "line 2 is not valid YAML.*tabs"),
        ("train: {steps: 1}\ntrain: {steps: 2}", "duplicate key"),
        ("run: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("train: {steps: 5}".encode("utf-16"), "not UTF-8"),
        ("a: " + "[" * 5000, "not valid YAML"),
        ("a: &a [*a]", "nested more than 32"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)),
            "more than 100,000 values",
        ),
        ("#" * 2**21, "larger than 1 MiB"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_refused(write, content, said):
    with pytest.raises(InputError, match=said):
        load(write(content))


def test_a_new_choice_drops_the_old_ones_fields():
    earlier = {
        "model": {"family": "gpt_neox", "config": {"rotary_pct": 0.5}},
        "optimizer": {"lr": 0.3, "betas": [0.8, 0.9]},
        "schedule": {"name": "cosine", "warmup_steps": 4, "min_lr_ratio": 0.1},
        "train.steps": 5,
        "data.split": "9,1",
    }
    config = load(
        earlier, "model.family=llama", "optimizer.name=sgd", "schedule.name=constant", "train.epochs=2", "data.val=v"
    )
    assert (config.model.config, config.optimizer.lr, config.schedule.warmup_steps) == ({}, 0.3, 4)
    assert (config.train.steps, config.data.split) == (None, None)


def test_the_environment_sets_defaults(monkeypatch):
    monkeypatch.setenv("JIT_COMPILE", "True")
    monkeypatch.setenv("RAYNPU_STORAGE", "/somewhere")
    assert (load().npu.jit_compile, load().run.storage) == (True, "/somewhere")
    assert not load("npu.jit_compile=false").npu.jit_compile


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("postgresql://me:p@ss@db:5432/runs", "postgresql://db:5432/runs"),
        ("at s3://KEY:a/b+c@bucket/runs?region=x failed", "at s3://bucket/runs?region=x failed"),
        ("https://token@host/x?access_token=abc&page=2", "https://host/x?page=2"),
        ("abfs://container@account/runs", "abfs://container@account/runs"),
        ("s3://bucket/run@best", "s3://bucket/run@best"),
    ],
)
def test_credentials_are_taken_out_of_addresses(address, shown):
    assert redact(address) == shown
