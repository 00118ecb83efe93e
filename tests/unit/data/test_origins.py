"""`DataSpec.origin_of` names the records that a training sample was made of."""

import re

import numpy as np
from PIL import Image

from raynpu.config.loading import load_config
from raynpu.data.text.token_files import megatron
from raynpu.tasks import create_task, section_types
from tests.support.lm.chats import turns, write_lines


def task_with(**sections):
    return create_task(load_config([sections], section_types))


def named_lines(origin):
    """Each file's stem with each of its lines."""
    found = set()
    for stem, listed in re.findall(r"/(\w+)\.jsonl, lines? ([^;]+)", origin):
        for first, last in re.findall(r"(\d+)(?: to (\d+))?", listed):
            found |= {(stem, line) for line in range(int(first), int(last or first) + 1)}
    return found


def test_a_sample_of_a_mixture_or_a_phase_names_its_lines(tmp_path):
    # Each document repeats a letter of its own. Empty and bad records have lines, and no tokens.
    lines = {}
    for stem, letters in (("first", "abcdefg"), ("second", "hijklmn"), ("other", "opqrstu")):
        records = [record for letter in letters for record in ({"text": letter * 6}, {"text": ""}, {"bad": 1})]
        write_lines(tmp_path / f"{stem}.jsonl", records)
        lines |= {ord(letter): (stem, 3 * index + 1) for index, letter in enumerate(letters)}
    corpora = [{"path": f"{tmp_path}/[fs]*.jsonl", "name": "two"}, {"path": f"{tmp_path}/other.jsonl"}]
    data = {"train": corpora, "split": "9,1", "seq_len": 14, "skip_bad_records": True}
    task = task_with(data=data, train={"phases": [{"from_step": 2, "weights": {"two": 1, "other": 3}}]})
    spec = task.data_spec
    first = task.config.train.batch_size
    mixture = task.dataset("train")
    for samples, indices in ((mixture, range(len(mixture))), (spec.phase_samples(1), range(first, first + 12))):
        for index in indices:
            assert named_lines(spec.origin_of(samples, index)) == {lines[token] for token in samples[index] if token}
    assert spec.origin_of([1, 2], 0) is None


def test_a_row_of_conversations_names_their_lines(task_of):
    chats = [{"messages": turns(("user", f"<{line}>"), ("assistant", "a" * line))} for line in range(1, 30)]
    task = task_of(chats, "data.seq_len=64")
    rows = task.dataset("train")
    for index in range(len(rows)):
        held = re.findall(r"<(\d+)>", bytes(rows[index].inputs.tolist()).decode())
        assert named_lines(task.data_spec.origin_of(rows, index)) == {("chats", int(line)) for line in held}


def test_plain_text_and_token_files_give_offsets(tmp_path):
    (tmp_path / "a.txt").write_text("a" * 25)
    (tmp_path / "b.txt").write_text("b" * 30)
    with megatron.writing(f"{tmp_path}/web", np.dtype("u1")) as writer:
        writer.add(np.arange(100), [100])
    for corpus, expected in (
        ("*.txt", f"{tmp_path}/a.txt, tokens 20 to 24 of 25; {tmp_path}/b.txt, tokens 0 to 5 of 30"),
        ("web", f"{tmp_path}/web, tokens 20 to 30"),
    ):
        task = task_with(data={"train": f"{tmp_path}/{corpus}", "seq_len": 10})
        assert task.data_spec.origin_of(task.dataset("train"), 2) == expected


def test_an_image_is_named_by_its_path(tmp_path):
    for kind in ("images", "masks"):
        (tmp_path / kind).mkdir()
        for name in "ab":
            Image.fromarray(np.eye(8, dtype=np.uint8)).save(tmp_path / kind / f"{name}.png")
    train = {kind: str(tmp_path / kind) for kind in ("images", "masks")}
    task = task_with(task="segmentation", data={"train": train, "classes": ["ground", "line"]})
    assert task.data_spec.origin_of(task.dataset("train"), 1) == str(tmp_path / "images/b.png")
