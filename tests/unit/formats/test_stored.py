"""What a release has stored opens in every later one. Never write the folders in tests/stored again."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from transformers import AutoTokenizer

from raynpu import InputError
from raynpu.driver.job import check_job
from raynpu.driver.plan import make_plan
from raynpu.tasks.lm.generation import _load_pyfunc
from tests.support.runs import ROOT, largest_difference

STORED = ROOT / "tests/stored"
LM_DATA = {"data": {"train": str(STORED / "stopped-lm/corpus.jsonl"), "split": "9,1", "seq_len": 16}}


def put_back(name, train):
    shutil.copytree(STORED / name / "run", train.storage / "run")
    return json.loads((STORED / name / "losses.json").read_text())


def assert_goes_on_as_it_did(run, expected, step):
    assert run.events("resumed")[0]["step"] == step
    assert largest_difference(run.curve(), dict(enumerate(expected["train"], 1))) < 1e-5
    assert run.result["metrics"]["val/loss"] == pytest.approx(expected["val"], abs=1e-5)


def test_a_run_of_ones_own_task_resumes(train):
    """It was saved at step 5 under ZeRO-2 on two workers, and went on to these losses."""
    expected = put_back("format-1", train)
    run = train(STORED / "format-1/run/config.yaml", {"run.storage": str(train.storage)})
    assert [event["step"] for event in run.events("resumed")] == [5]
    assert largest_difference(run.curve(), dict(enumerate(expected, 1))) < 1e-5


def test_a_segmentation_run_resumes(train):
    """Commit 3e1f755 stopped it by SIGTERM, and a copy went on to these losses."""
    expected = put_back("stopped-segmentation", train)
    run = train(STORED / "stopped-segmentation/run/config.yaml", {"run.storage": str(train.storage)})
    assert_goes_on_as_it_did(run, expected, 6)


@pytest.mark.parametrize("given", ["its command", "its config"])
def test_a_language_model_resumes_with_the_tokens_that_it_began_with(train, given):
    """Made likewise. That commit added no BOS, and the model that the run began from is gone."""
    expected = put_back("stopped-lm", train)
    if given == "its command":
        options = [{"train": {"init_from": "/shared/base", "batch_size": 4}, "optimizer.lr": 0.01}]
        options.append("model.config.rope_theta=50")
    else:
        places = {"run.storage": str(train.storage), "data.tokenizer": str(STORED / "stopped-lm/run/tokenizer")}
        options = [STORED / "stopped-lm/run/config.yaml", places]
    # The second job reads a checkpoint of this release.
    train(*options, LM_DATA, "train.steps=40", "schedule.decay_steps=60", workers=2)
    run = train(*options, LM_DATA, "train.steps=60", workers=2)
    assert_goes_on_as_it_did(run, expected, 28)
    assert AutoTokenizer.from_pretrained(run.folder / "model")("a").input_ids[0] != 1


def test_an_export_scores_as_its_run_did_and_is_served(train):
    expected = json.loads((STORED / "stopped-lm/losses.json").read_text())
    model = STORED / "stopped-lm/model"
    assert train.evaluate(model, LM_DATA).metrics["val/loss"] == pytest.approx(expected["val"], abs=1e-5)
    assert len(_load_pyfunc(str(model)).predict(["Order"])) == 1


def test_a_lora_run_on_chats_resumes_with_its_settings_and_its_rows(train):
    """Commit 8229ec9 wrote it, in version 3, and went on to these losses. It left the long conversations out."""
    expected = put_back("lora-chat", train)
    inputs = STORED / "lora-chat"
    moved = {"train.init_from": str(inputs / "base"), "data.train": str(inputs / "chats.jsonl")}
    train(moved, "train.steps=6")
    run = train("train.steps=8")
    assert_goes_on_as_it_did(run, expected, 4)
    assert run.result["left_out"] == {"train/too_long": 4}


@pytest.mark.parametrize("name", ["balanced-experts", "unbalanced-experts"])
@pytest.mark.thorough
def test_a_mixture_of_experts_goes_on_with_the_balancing_that_it_had(train, name):
    """Commit 8229ec9 wrote the first. 3e1f755 wrote the second, and ignored its `router_aux_loss_coef`."""
    expected = put_back(name, train)
    branch = train(LM_DATA, f"train.branch_from={train.run().folder}", "train.steps=8", name="branch")
    assert branch.result["metrics"]["val/loss"] == pytest.approx(expected["val"], abs=1e-5)
    tuned = train.config(LM_DATA, f"train.init_from={train.run().folder}", name="tuned")
    assert tuned.model.balance_experts
    train(LM_DATA, "train.steps=6")
    assert_goes_on_as_it_did(train("train.steps=8"), expected, 4)


def test_logged_models_load_and_predict_what_they_did():
    """Commit 8229ec9 logged them, and gave these predictions through MLflow."""
    from mlflow.pyfunc import load_model

    folder = STORED / "logged-models"
    continuation = load_model(str(folder / "language-model")).predict(["Order"])
    assert continuation == json.loads((folder / "continuation.json").read_text())
    image = np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8)
    labels = load_model(str(folder / "segmentation")).predict(image)
    assert np.array_equal(labels, Image.open(folder / "labels.png"))


@pytest.mark.thorough
def test_a_run_that_held_images_out_resumes_with_its_split(train):
    """Made likewise, in version 2."""
    expected = put_back("held-out-images", train)
    parts = STORED / "held-out-images/parts"
    train({"data.train": {"images": str(parts / "images"), "masks": str(parts / "masks")}}, "train.steps=6", workers=2)
    assert_goes_on_as_it_did(train("train.steps=8", workers=2), expected, 4)


@pytest.mark.parametrize("kind", ["images", "masks"])
@pytest.mark.thorough
def test_an_edit_that_keeps_every_size_and_count_is_noticed_once_the_run_has_gone_on(train, tmp_path, kind):
    put_back("held-out-images", train)
    parts = shutil.copytree(STORED / "held-out-images/parts", tmp_path / "parts")
    train({"data.train": {"images": str(parts / "images"), "masks": str(parts / "masks")}}, "train.steps=5")
    for file in (parts / kind).iterdir():
        Image.open(file).save(file, compress_level=1)
    check_job(make_plan(train.config("train.steps=6")))
    for file in (parts / kind).iterdir():
        Image.open(file).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(file)
    with pytest.raises(InputError, match="holds other data than it did"):
        train("train.steps=6")


def test_a_branch_reads_images_as_its_parents_release_did(train):
    put_back("held-out-images", train)
    assert train.config(f"train.branch_from={train.run().folder}", name="branch").data.transparency == "ignored"
