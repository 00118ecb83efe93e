"""A weighted mixture of conversations and plain text."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import raynpu
from raynpu import InputError
from raynpu.config.loading import load_config
from raynpu.tasks import create_task, section_types
from tests.support.lm.chats import PLAIN, turns, write_lines
from tests.support.runs import ENGINES, TINY_LM, largest_difference

DOCUMENTS = [f"Page {number} of a book." for number in range(20)]


@pytest.fixture
def data(tmp_path):
    chats = [{"messages": turns(("user", f"{number}+1?"), ("assistant", str(number + 1)))} for number in range(20)]
    corpora = [
        {"path": write_lines(tmp_path / "chats.jsonl", chats), "weight": 3},
        {"path": write_lines(tmp_path / "book.jsonl", [{"text": text} for text in DOCUMENTS]), "weight": 1},
    ]
    return {"format": "chat", "chat_template": PLAIN, "train": corpora, "seq_len": 32}


def rows_of(data):
    task = create_task(load_config([{"data": data}], section_types))
    task.data_spec.check(["train", "val"])
    mixture = task.dataset("train")
    return [mixture[index] for index in range(len(mixture))]


@pytest.mark.parametrize("how", ["found", "stated", "text file", "unpacked"])
def test_text_trains_on_every_token_and_takes_its_share(data, tmp_path, how):
    if how == "stated":
        del data["format"]
        data["train"] = [
            corpus | {"format": kind} for corpus, kind in zip(data["train"], ("chat", "text"), strict=True)
        ]
    elif how == "text file":
        (tmp_path / "book.txt").write_text(" ".join(DOCUMENTS))
        data["train"][1]["path"] = str(tmp_path / "book.txt")
    rows = rows_of(data | ({"pack": False} if how == "unpacked" else {}))
    of_text = [row for row in rows if b"book" in bytes(row.inputs.tolist())]
    assert len(rows) == 4 * len(of_text)
    assert all((row.targets >= 0).all() == (b"book" in bytes(row.inputs.tolist())) for row in rows)
    assert any(row.starts.any() for row in of_text) == (how in ("found", "stated"))


def test_conversations_are_not_taken_for_text(data, tmp_path):
    write_lines(tmp_path / "book.jsonl", [{"text": "a"}, {"messages": turns(("user", "?"), ("assistant", "!"))}])
    with pytest.raises(InputError, match=r"book\.jsonl, line 1, has no field 'messages'"):
        rows_of(data)
    data["train"][0]["format"] = "chat"
    with pytest.raises(InputError, match=r"Set data\.format=chat"):
        rows_of(data | {"format": "text"})


def test_preview_shows_both_kinds(data):
    samples = raynpu.preview({"data": data}, samples=32)["samples"]
    texts = ["".join(span["text"] for spans in sample["documents"] for span in spans) for sample in samples]
    assert {len(text) for text in texts if "book" in text} == {33}
    assert any(text.startswith("U:") for text in texts)


@pytest.mark.thorough
def test_a_mixture_scores_as_transformers_does_on_any_layout(train, data, tmp_path):
    (tmp_path / "page.txt").write_text(DOCUMENTS[0])
    data["val"] = [data["train"][0]["path"], str(tmp_path / "page.txt")]
    alone = train(TINY_LM, {"data": data}, name="alone")
    sharded = train(TINY_LM, {"data": data}, ENGINES["fsdp"], "train.micro_batch_size=1", workers=2)
    assert largest_difference(alone.curve(), sharded.curve()) < 1e-5
    ids = torch.tensor([list(DOCUMENTS[0].encode())])
    expected = AutoModelForCausalLM.from_pretrained(alone.folder / "model")(ids, labels=ids).loss.item()
    assert alone.returned.metrics["val/loss/page"] == pytest.approx(expected, abs=1e-4)
    assert "val/loss/chats" in alone.returned.metrics
