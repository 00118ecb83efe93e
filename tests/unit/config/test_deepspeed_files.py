"""A DeepSpeed file means what it means to DeepSpeed, whose own parser and schedulers are the reference."""

import json

import pytest
import torch

from raynpu import InputError
from raynpu.config.deepspeed_json import DeepSpeedFile
from raynpu.config.loading import load_config
from raynpu.engines.zero import import_deepspeed
from raynpu.optim.schedules import rate_factor
from tests.support.runs import TOY, largest_difference


def load(*layers, **options):
    return load_config(layers, **options)


@pytest.fixture
def write(tmp_path):
    def write(content, name):
        (tmp_path / name).write_text(content)
        return str(tmp_path / name)

    return write


@pytest.fixture
def taken_by_deepspeed(write, monkeypatch):
    """The override that names a file with this content, once DeepSpeed has parsed it."""
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")

    def take(content):
        text = content if isinstance(content, str) else json.dumps({"train_batch_size": 8} | content)
        take.parsed = import_deepspeed("cpu").DeepSpeedConfig(path := write(text, "ds.json"))
        return f"engine.deepspeed_config={path}"

    return take


@pytest.fixture
def real(shared_data):
    return lambda name: f"engine.deepspeed_config={next((shared_data / 'configs/deepspeed').glob(f'*{name}*'))}"


def test_values_fill_the_keys_left_unset(real):
    config = load(real("bigscience"), defaults=[{"train.batch_size": 3}])
    assert (config.train.batch_size, config.train.micro_batch_size, config.engine.stage) == (16, 1, 1)
    engine = config.engine
    assert (engine.precision, engine.loss_scale, engine.initial_loss_scale) == ("fp16", "dynamic", 4096)
    assert (engine.loss_scale_window, engine.loss_scale_hysteresis) == (500, 2)
    assert load(config) == config


def test_a_file_without_zero_runs_as_ddp_with_its_optimizer(real):
    config = load(real("dse"))
    assert (config.engine.label, config.train.batch_size, config.train.micro_batch_size) == ("DDP", 24, 3)
    expected = {"name": "adamw", "lr": 3e-5, "weight_decay": 0, "bias_correction": False, "betas": (0.9, 0.999)}
    assert expected.items() <= dict(config.optimizer).items()


def test_auto_values_take_ours_and_tuning_passes_through(real):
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
        ("train.grad_clip=0.5", "gradient_clipping=1"),
    ],
)
def test_a_contradiction_names_both(real, override, theirs):
    with pytest.raises(InputError, match=f"{override} contradicts {theirs} in .*bigscience"):
        load(real("bigscience"), override)


def test_offload_goes_to_host_memory_only(real, write):
    engine = load(real("offload")).engine
    assert (engine.stage, engine.offload_optimizer, engine.offload_parameters) == (3, True, True)
    file = write(json.dumps({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}), "ds.json")
    with pytest.raises(InputError, match=r"device=nvme .* host memory only"):
        load(f"engine.deepspeed_config={file}")


def test_accumulation_needs_the_worker_count(write):
    file = write(json.dumps({"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3}), "ds.json")
    assert load(f"engine.deepspeed_config={file}", "cluster.workers=4").train.batch_size == 24
    with pytest.raises(InputError, match="depend on the cluster"):
        load(f"engine.deepspeed_config={file}")


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ('{"train_batch_sise": 4}', "Did you mean train_batch_size"),
        ('{"a": 1', "not valid JSON"),
        ("[" * 5000, "not valid JSON"),
        ("[]", "one JSON object"),
        ('{"gradient_clipping": NaN\n}', "grad_clip should be a finite number"),
    ],
)
def test_a_bad_file_is_refused(write, content, said):
    with pytest.raises(InputError, match=said):
        load(f"engine.deepspeed_config={write(content, 'ds.json')}")


def test_its_tuning_trains_to_the_same_weights(real, train):
    tuned = train(TOY, real("z2"), "train.micro_batch_size=2", workers=3)
    assert tuned.events("resumed") == [] and "ZeRO-2" in (tuned.checkpoint() / "manifest.json").read_text()
    assert largest_difference(tuned.tensors(), train(TOY, name="ddp").tensors()) < 1e-5


@pytest.mark.parametrize(
    "content",
    [
        '{\n// A comment\n"train_batch_size": 8, # another\n/* and a third */ "steps_per_print": 1e3,\n}',
        "train_batch_size: 8\nzero_optimization: {\n  stage: 2\n}",
        {"tensorboard": {"enabled": True, "output_path": "boards", "job_name": "trial"}},
        {"flops_profiler": {"enabled": False, "profile_step": 1, "module_depth": -1, "detailed": True}},
        {"wandb": {"enabled": False, "project": "x"}, "comms_logger": {"verbose": True}, "autotuning": {"fast": True}},
        {"zero_optimization": {"stage": 3, "max_live_parameters": 0, "gather_16bit_weights_on_model_save": True}},
        {"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 1, "zero_quantized_weights": False}},
        {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "none", "ratio": 0.5}}},
        {"zero_optimization": True},
        {"activation_checkpointing": {"partition_activations": False, "number_checkpoints": 4}},
        {"bfloat16": {"enabled": True}, "data_types": {"grad_accum_dtype": "bf16"}},
        {"checkpoint": {"use_node_local_storage": True}, "aio": {"block_size": 1024}, "_comment": "ours"},
        {"optimizer": {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.9}}},
    ],
)
def test_what_deepspeed_takes_is_taken(taken_by_deepspeed, content):
    config = load(taken_by_deepspeed(content))
    parsed = taken_by_deepspeed.parsed
    assert (config.train.batch_size, config.engine.stage) == (parsed.train_batch_size, parsed.zero_optimization_stage)
    assert config.log.tensorboard == parsed.monitor_config.tensorboard.enabled
    assert (config.engine.precision == "bf16") == parsed.bfloat16_config.enabled


def test_every_key_that_deepspeed_has_is_taken_at_its_default(taken_by_deepspeed):
    taken_by_deepspeed({"zero_optimization": {"stage": 3, "offload_optimizer": {}, "offload_param": {}}})
    parsed = taken_by_deepspeed.parsed
    blocks = {"zero_optimization": parsed.zero_config, "fp16": parsed.float16_config, "bf16": parsed.bfloat16_config}
    content = {name: block.model_dump(mode="json") for name, block in blocks.items()}
    with open(taken_by_deepspeed({}).partition("=")[2], "w") as file:
        json.dump(content, file)
    assert load(f"engine.deepspeed_config={file.name}").engine.stage == 3


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ({"flops_profiler": {"enabled": True}}, "flops_profiler.enabled"),
        ({"zero_optimization": {"stage": 3, "zero_quantized_weights": True}}, "zero_quantized_weights"),
        ({"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 8}}, "zero_hpz_partition_size"),
        ({"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu", "ratio": 0.3}}}, "ratio"),
        ({"tensor_parallel": {"autotp_size": 2}}, "autotp_size"),
        ({"activation_checkpointing": {"cpu_checkpointing": True}}, "cpu_checkpointing"),
        ({"optimizer": {"type": "Lamb"}}, "optimizer.type=Lamb"),
    ],
)
def test_a_feature_that_raynpu_lacks_is_refused_by_name(taken_by_deepspeed, content, named):
    with pytest.raises(InputError, match=named):
        load(taken_by_deepspeed(content))


@pytest.mark.parametrize("kind", ["WarmupLR", "WarmupDecayLR"])
def test_the_rates_follow_deepspeeds_scheduler(taken_by_deepspeed, kind):
    params = {"warmup_min_lr": 0.002, "warmup_max_lr": 0.01, "warmup_num_steps": 5, "warmup_type": "linear"}
    params |= {"total_num_steps": 20} if kind == "WarmupDecayLR" else {}
    content = {"optimizer": {"type": "Adam", "params": {"lr": 0.5}}, "scheduler": {"type": kind, "params": params}}
    config = load(taken_by_deepspeed(content))
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.5)
    theirs = getattr(import_deepspeed("cpu").runtime.lr_schedules, kind)(optimizer, **params)
    for step in range(1, 21):
        # raynpu's warm-up is one step ahead, so that no step has a rate of 0.
        theirs.step(step if step <= 5 else step - 1)
        assert config.optimizer.lr * rate_factor(config.schedule, step, 20) == pytest.approx(theirs.get_last_lr()[0])


def test_the_log_says_what_was_assumed_where_the_file_is_silent(train, write, caplog):
    offload = {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": True}}
    file = write(json.dumps({"train_micro_batch_size_per_gpu": 2, "zero_optimization": offload}), "ds.json")
    train(TOY, f"engine.deepspeed_config={file}", workers=2)
    for ours, theirs in (
        ("train.batch_size=7", 4),
        ("schedule.name=cosine", "constant"),
        ("engine.precision=auto", "fp32"),
    ):
        assert f"{ours} is assumed. DeepSpeed takes {theirs}." in caplog.text
    assert DeepSpeedFile(file).tuning()["zero_optimization"]["offload_optimizer"] == {"pin_memory": True}
    file = write('{"train_batch_size": 8, "fp16": {"enabled": true}, "schedular_note": 1}', "ds.json")
    notes = " ".join(DeepSpeedFile(file).assumptions(load(f"engine.deepspeed_config={file}")))
    assert "loss_scale_hysteresis=1 is assumed. DeepSpeed takes 2." in notes and "schedular_note" in notes
    assert "batch_size" not in notes and "precision" not in notes
