"""Preference pairs in TRL's forms, and a tiny model to tune on them."""

from tests.support.lm.chats import turns, write_lines
from tests.support.lm.tiny import save_model, save_tokenizer

# As Qwen's does, it writes a newline after the token that ends a turn.
TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
# Every step takes all six pairs, and a weight's change is a tenth of its gradient.
BY_SGD = {
    "task": "dpo",
    "optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0, "weight_decay": 0},
    "schedule.name": "constant",
    "train": {"steps": 2, "batch_size": 6, "grad_clip": None},
    "checkpoint": {"at": [1]},
}


def texts(number):
    return f"Order {number}?", " It's paid." * (1 + number % 3), f" {number * 100} yuan" * (1 + number % 2)


def chat_pair(number):
    question, chosen, rejected = texts(number)
    history = turns(("user", "Day?"), ("assistant", "1990")) * (number % 2)
    return {
        "prompt": history + turns(("user", question)),
        "chosen": turns(("assistant", chosen.strip())),
        "rejected": turns(("assistant", rejected.strip())),
    }


def text_pair(number):
    return dict(zip(("prompt", "chosen", "rejected"), texts(number), strict=True))


def without_prompt(pair):
    return {side: pair["prompt"] + pair[side] for side in ("chosen", "rejected")}


def write_pairs(path, numbers, form=chat_pair):
    return write_lines(path, map(form, numbers))


def save_source(folder, family="llama", **changes):
    save_model(folder, family, vocab_size=304, max_position_embeddings=128, **changes)
    save_tokenizer(folder, "<s> $A", chat_template=TEMPLATE)
    return str(folder)
