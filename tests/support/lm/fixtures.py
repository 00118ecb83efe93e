"""Fixtures for the tests of language models."""

from functools import partial

import pytest

from tests.support.download_models import cached_model
from tests.support.lm.chats import chat_task


@pytest.fixture
def task_of(tmp_path):
    return partial(chat_task, tmp_path)


@pytest.fixture
def pythia_14m():
    return cached_model("EleutherAI/pythia-14m", "model.safetensors")


@pytest.fixture
def pythia_70m():
    return cached_model("EleutherAI/pythia-70m", "config.json")


@pytest.fixture
def web_vocabulary(shared_data):
    return str(shared_data / "megatron/gpt2-tiny-vocab.json")
