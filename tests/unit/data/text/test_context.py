"""The context that a config without `data.seq_len` gets, and conversations that do not fit one."""

import pytest

from raynpu import InputError
from raynpu.config.loading import load_config
from raynpu.driver.plan import make_plan
from raynpu.formats.config import migrate_stored
from raynpu.sources.source import Source
from raynpu.tasks import create_task, section_types
from tests.support.lm.chats import CHAT, PLAIN, answering, asking, remedy_in, sequences_of, write_lines

# A conversation takes 9 tokens beside its answer.
LONG = answering(content="x" * 414)


@pytest.mark.parametrize(
    ("records", "layers", "context"),
    [
        ([CHAT], [], 256),
        ([CHAT, LONG], [], 512),
        ([CHAT, LONG], ["model.config.max_position_embeddings=430"], 430),
        ([CHAT], ["model.family=gpt2", "model.config.n_positions=64"], 64),
    ],
)
def test_the_default_context_holds_every_conversation(task_of, records, layers, context):
    task = task_of(records, *layers)
    assert task.config.data.seq_len == context and len(sequences_of(task)) == len(records)
    assert task.data_spec.left_out(["train", "val"]) == {}


def test_the_plan_has_the_context_of_the_longest_in_any_file(train, tmp_path):
    short, long = (write_lines(tmp_path / f"{name}.jsonl", [record]) for name, record in (("a", CHAT), ("b", LONG)))
    data = {"format": "chat", "chat_template": PLAIN, "train": short, "val": long}
    assert make_plan(train.config({"data": data})).config.plain()["data"]["seq_len"] == 512


@pytest.mark.parametrize(
    ("layer", "said"),
    [
        ({"data.seq_len": 300}, "Set data.seq_len=423"),
        ({"model.config.max_position_embeddings": 300}, "The model takes at most 300"),
        ({"train.phases": [{"from_step": 2, "seq_len": 300}]}, "the phase's seq_len=423"),
    ],
)
def test_a_conversation_that_does_not_fit_is_refused_with_its_place(task_of, layer, said):
    with pytest.raises(
        InputError, match=rf"1 of the 3 conversations .* 423: .*chats\.jsonl, line 2\.\n.*{said}"
    ) as error:
        task_of([CHAT, LONG, CHAT], layer)
    assert len(sequences_of(task_of([CHAT, LONG, CHAT], layer, remedy_in(error)))) == 3


def test_what_the_user_cuts_or_drops_is_counted(task_of):
    records = [CHAT, LONG, asking(content="?" * 50)]
    cut, dropped = (task_of(records, "data.seq_len=16", f"data.too_long={choice}") for choice in ("cut", "drop"))
    assert sequences_of(cut) == ["U:2+2?|A:[4#]", "U:2+2?|A:[xxxxxxxx]"] and sequences_of(dropped) == ["U:2+2?|A:[4#]"]
    assert cut.data_spec.left_out(["train"]) == {"train/cut": 1, "train/too_long": 1}
    assert dropped.data_spec.left_out(["train", "val"]) == {"train/too_long": 2, "val/too_long": 2}
    assert cut.fingerprint() != dropped.fingerprint()


def test_a_config_from_before_these_choices_keeps_its_rows(tmp_path):
    records = [CHAT | {"score": 3}, LONG, {"messages": CHAT["messages"] * 2 + CHAT["messages"][:1]}, CHAT, LONG]
    data = {
        "format": "chat",
        "chat_template": PLAIN,
        "train": write_lines(tmp_path / "a.jsonl", records),
        "seq_len": 256,
    }
    task = create_task(load_config([migrate_stored({"task": "lm", "data": data})], section_types))
    # As the release that stored such configs gives it.
    assert task.fingerprint() == "3 conversations, d6bd99b5e4180ad5, seq_len 256"
    assert sequences_of(task) == ["U:2+2?|A:[4#]", "U:2+2?|A:[4#]U:2+2?|A:[4#]U:2+2?"]


@pytest.mark.parametrize(
    ("source", "size", "context"),
    [
        (None, 100_000, 256),
        ({"model": {"config": {"max_position_embeddings": 8192}}}, 100_000, 2048),
        ({"model": {"config": {"max_position_embeddings": 1024}}}, 100_000, 1024),
        ({"model": {"config": {"max_position_embeddings": 8192}}}, 11_000, 640),
        ({"model": {"config": {"max_position_embeddings": 8192}}}, 100, 97),
        ({"model": {}, "data": {"seq_len": 512}}, 100_000, 512),
    ],
)
def test_tuning_on_text_gets_the_trained_context_as_far_as_the_data_allows(tmp_path, source, size, context):
    (tmp_path / "a.txt").write_text("x" * size)
    layers = [{"data.train": str(tmp_path / "a.txt"), "train.batch_size": 4}]
    if source:
        layers += [Source({"task": "lm"} | source).model_config_layer([]), "train.init_from=base"]
    assert create_task(load_config(layers, section_types)).config.data.seq_len == context
