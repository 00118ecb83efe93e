"""Merging and checking configs, as people write them."""

import json

import pytest

from raynpu import InputError
from raynpu.config.deepspeed_json import DeepSpeedFile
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


class TestDeepSpeedJson:
    @pytest.fixture
    def real(self, shared_data):
        return lambda name: f"engine.deepspeed_config={next((shared_data / 'configs/deepspeed').glob(f'*{name}*'))}"

    def test_values_fill_the_keys_left_unset(self, real):
        config = load(real("bigscience"), defaults=[{"train.batch_size": 3}])
        assert (config.train.batch_size, config.train.micro_batch_size, config.engine.stage) == (16, 1, 1)
        engine = config.engine
        assert (engine.precision, engine.loss_scale, engine.initial_loss_scale) == ("fp16", "dynamic", 4096)
        assert (engine.loss_scale_window, engine.loss_scale_hysteresis) == (500, 2)
        assert load(config) == config

    def test_a_file_without_zero_runs_as_ddp_with_its_optimizer(self, real):
        config = load(real("dse"))
        assert (config.engine.label, config.train.batch_size, config.train.micro_batch_size) == ("DDP", 24, 3)
        expected = {"name": "adamw", "lr": 3e-5, "weight_decay": 0, "bias_correction": False, "betas": (0.9, 0.999)}
        assert expected.items() <= dict(config.optimizer).items()

    def test_auto_values_take_ours_and_tuning_passes_through(self, real):
        config = load(real("z2"), "train.batch_size=5", "engine.precision=bf16", "train.grad_clip=0.3")
        assert (config.train.batch_size, config.engine.precision, config.train.grad_clip) == (5, "bf16", 0.3)
        assert DeepSpeedFile(config.engine.deepspeed_config).tuning()["zero_optimization"]["round_robin_gradients"]

    @pytest.mark.parametrize(
        ("override", "theirs"),
        [
            ("train.batch_size=8", "train_batch_size=16"),
            ("engine.zero_stage=3", "zero_optimization.stage=1"),
            ("engine.precision=bf16", "fp16.enabled=true"),
            ("engine.name=ddp", "zero_optimization.stage=1"),
            ("train.grad_clip=0.5", "gradient_clipping=1.0"),
        ],
    )
    def test_a_contradiction_names_both(self, real, override, theirs):
        with pytest.raises(InputError, match=f"{override} contradicts {theirs} in .*bigscience"):
            load(real("bigscience"), override)

    def test_offload_goes_to_host_memory_only(self, real, write):
        engine = load(real("offload")).engine
        assert (engine.stage, engine.offload_optimizer, engine.offload_parameters) == (3, True, True)
        file = write(json.dumps({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}), "ds.json")
        with pytest.raises(InputError, match=r"device=nvme .* host memory only"):
            load(f"engine.deepspeed_config={file}")

    def test_accumulation_needs_the_worker_count(self, write):
        file = write(json.dumps({"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3}), "ds.json")
        assert load(f"engine.deepspeed_config={file}", "cluster.workers=4").train.batch_size == 24
        with pytest.raises(InputError, match="depend on the cluster"):
            load(f"engine.deepspeed_config={file}")

    @pytest.mark.parametrize(
        ("content", "said"),
        [
            ('{"train_batch_sise": 4}', "Did you mean train_batch_size"),
            ('{"a": 1,}', "not valid JSON"),
            ("[]", "one JSON object"),
            ('{"gradient_clipping": NaN}', "NaN is no number"),
        ],
    )
    def test_a_bad_file_is_refused(self, write, content, said):
        with pytest.raises(InputError, match=said):
            load(f"engine.deepspeed_config={write(content, 'ds.json')}")

    def test_its_tuning_trains_to_the_same_weights(self, real, train):
        from tests.runs import TOY, largest_difference

        tuned = train(TOY, real("z2"), "train.micro_batch_size=2", workers=3)
        assert tuned.events("resumed") == [] and "ZeRO-2" in (tuned.checkpoint() / "manifest.json").read_text()
        assert largest_difference(tuned.tensors(), train(TOY, name="ddp").tensors()) < 1e-5
