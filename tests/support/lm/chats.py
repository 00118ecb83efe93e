"""Small conversations under a plain template, with bytes as tokens, and what is trained of them."""

import json
import re
import shlex

from raynpu.config.loading import load_config
from raynpu.tasks import create_task, section_types

PLAIN = (
    "{% for tool in tools or [] %}T:{{ tool | tojson }}|{% endfor %}"
    "{% for m in messages %}{{ m.role[0] | upper }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "{{ '#' if m.role == 'assistant' else '|' }}{% endfor %}{% if add_generation_prompt %}A:{% endif %}"
)


def turns(*pairs):
    return [{"role": role, "content": text} for role, text in pairs]


EXCHANGE = turns(("user", "2+2?"), ("assistant", "4"))
CHAT = {"messages": EXCHANGE}


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def chat_task(folder, records, *layers, template=PLAIN):
    """A checked task that trains on those records, or on that file, and scores the same."""
    path = records if isinstance(records, str) else write_lines(folder / "chats.jsonl", records)
    data = {"format": "chat", "chat_template": template, "train": path, "val": path}
    task = create_task(load_config([{"data": data}, *layers], section_types))
    task.data_spec.check(["train", "val"])
    return task


def sequences_of(task, split="train"):
    """Each sequence's text, with its targets in brackets."""
    found = []
    for row in task.dataset(split):
        for start, stop in zip(row.starts, [*row.starts[1:], len(row.inputs)], strict=True):
            following = [*row.inputs[start + 1 : stop], max(row.targets[stop - 1], 0)]
            marked = zip(following, row.targets[start:stop], strict=True)
            text = chr(row.inputs[start]) + "".join(
                f"[{chr(id)}]" if id == target else chr(id) for id, target in marked
            )
            found.append(text.replace("][", "").rstrip("\0"))
    return sorted(filter(None, found))


def remedy_in(error):
    """The first setting that a message names, as a shell would pass it."""
    quoted, bare = re.search(r"[Ss]et (?:('data\.[^']+')|(data\.\w+=\w+))", str(error.value)).groups()
    return shlex.split(quoted or bare)[0]


def answering(**fields):
    return {"messages": [EXCHANGE[0], EXCHANGE[1] | fields]}


def asking(**fields):
    return {"messages": [EXCHANGE[0] | fields, EXCHANGE[1]]}
