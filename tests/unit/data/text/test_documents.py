"""Every file that a corpus names is read, and every field of a document is trained on, harmless or refused."""

import io

import pyarrow
import pytest
from pyarrow import parquet

from raynpu import InputError
from raynpu.data.text.reading import documents
from raynpu.data.text.reading.files import files_of
from tests.support.lm.chats import remedy_in, write_lines
from tests.unit.data.text.test_corpus import plan_for

TEXT = "A document that is long enough for one sample."
METADATA = {"id": "<urn:1>", "dump": "CC-MAIN", "url": "a.org", "language_score": 0.9, "label": 0, "stars": 4}
METADATA |= {"title": "A title of more than five words", "meta": {"set": "a name of more than five words"}}


@pytest.fixture(params=["jsonl", "parquet"])
def saved(request, tmp_path):
    def save(*records):
        if request.param == "jsonl":
            return write_lines(tmp_path / "a.jsonl", records)
        parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(records)), tmp_path / "a.parquet")
        return tmp_path / "a.parquet"

    return save


def test_metadata_and_copies_of_the_text_are_harmless(saved):
    clean = plan_for(saved({"text": TEXT})).fingerprint
    assert plan_for(saved({"text": TEXT, "prompt": TEXT[:10], "lead": TEXT[:30]} | METADATA)).fingerprint == clean


@pytest.mark.parametrize(
    "more",
    [
        {"completion": "4"},
        {"body": "The second half of the same document."},
        {"正文": "昇腾是华为推出的人工智能处理器系列产品"},
        {"comments": ["It has a reply of several words."]},
        {"images": ["a.png"]},
        {"weight": 0.5},
        {"label": False},
    ],
    ids=lambda more: ascii(*more),
)
def test_more_to_train_on_is_refused_and_can_be_ignored(saved, more):
    clean = plan_for(saved({"text": TEXT}, {"text": TEXT})).fingerprint
    path = saved({"text": TEXT}, {"text": TEXT} | more)
    with pytest.raises(InputError, match=rf"(line|row) 2, has .*'{next(iter(more))}'") as error:
        plan_for(path)
    assert plan_for(path, remedy_in(error)).fingerprint == clean


def test_skipped_records_are_counted_once(saved):
    task = plan_for(saved({"text": TEXT}, {"text": None}), "data.skip_bad_records=true").task
    assert task.data_spec.left_out(["train", "val"]) == {"train/bad_records": 1}


def test_no_match_of_a_glob_is_passed_over(tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "a.txt").write_text(TEXT)
    assert len(files_of(f"{tmp_path}/*")) == 1
    (tmp_path / "more/b.txt").write_text(TEXT)
    with pytest.raises(InputError, match=r"matches the folder .*more"):
        files_of(f"{tmp_path}/*")
    assert len(files_of(f"{tmp_path}/**/*.txt")) == len(files_of(f"{tmp_path}/**")) == 2
    (tmp_path / "c.txt").symlink_to(tmp_path / "gone")
    with pytest.raises(InputError, match=r"c\.txt is a link to a file that does not exist"):
        files_of(f"{tmp_path}/*.txt")


def test_a_csv_file_is_not_taken_for_plain_text(tmp_path):
    (tmp_path / "a.csv").write_text(f"id,text\n1,{TEXT}\n")
    with pytest.raises(InputError, match=r"a\.csv is a table"):
        plan_for(tmp_path / "a.csv")


def test_a_line_that_memory_cannot_hold_is_refused_by_name(tmp_path, monkeypatch):
    class Exhausted(io.TextIOWrapper):
        def readline(self, size):
            raise MemoryError

    monkeypatch.setattr(documents.io, "TextIOWrapper", Exhausted)
    with pytest.raises(InputError, match=r"a\.jsonl has a line .* too large"):
        files = [write_lines(tmp_path / "a.jsonl", [{"text": TEXT}])]
        list(documents.read_batches(files, documents.DataConfig(), None))
