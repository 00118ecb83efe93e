"""Prints docs/config.md from the schema. `make docs` writes it, and a test checks that it is current."""

import json
from typing import Literal, get_args, get_origin

from pydantic import BaseModel

from raynpu.config.optimization import IMPORT_PATH, CustomOptimizerConfig
from raynpu.config.schema import Config
from raynpu.config.section import declared_kind
from raynpu.tasks import BUILT_IN, section_types

HEAD = """# Config reference

Files merge from left to right, and then `key=value` overrides apply. `raynpu plan` prints the result.

- Files are YAML 1.2 in UTF-8, so `1e-4` is a number. Nothing in them is expanded or run; code is named only by `task`,
  `callbacks`, `optimizer.name` and `log.trackers`.
- The limits are 1 MiB, 32 levels and 100,000 values a file.
- Relative paths start at the folder that the command runs in.
- Changing `model.family`, `optimizer.name` or `schedule.name` in a later layer drops the old choice's fields. Setting
  a length in epochs drops an earlier one in steps, and the reverse.

A key's kind says what a job may do with it when it [resumes a run](checkpoints.md#settings).

| Kind | When the job leaves it out | When the job gives another value |
|---|---|---|
| fixed | The run keeps its value. | The job is refused. |
| fixed content | The run keeps its value. | The job is refused, unless the content is the same, as after a move. |
| changeable | The run keeps its value. | It holds from the next step on, or is refused if it can have no effect. |
| job | The default applies. | It holds for that job. |
"""


def sections_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [] if get_origin(annotation) is list else [s for member in get_args(annotation) for s in sections_in(member)]


def rows(section, prefix):
    for name, field in section.model_fields.items():
        inner = sections_in(field.annotation)
        if declared_kind(field):
            default = "" if field.is_required() or field.default_factory else f"`{json.dumps(field.default)}`"
            choices = (
                ", ".join(f"`{c}`" for c in get_args(field.annotation))
                if get_origin(field.annotation) is Literal
                else ""
            )
            meaning = " ".join(filter(None, [choices and choices + ".", field.description]))
            yield f"| `{prefix}{name}` | {default} | {declared_kind(field).value} | {meaning} |"
        for nested in inner if len(inner) == 1 else ():
            yield from rows(nested, f"{prefix}{name}.")


def table(title, lines):
    return "\n".join([f"\n## {title}\n", "| Key | Default | Kind | Meaning |", "|---|---|---|---|", *lines, ""])


def reference():
    top = {
        name: sections_in(field.annotation)
        for name, field in Config.model_fields.items()
        if name not in ("model", "data")
    }
    plain = [row for row in rows(Config, "") if row.split("`")[1] in ("task", "version", "callbacks")]
    text = HEAD + table("Top level", plain)
    for name, choices in top.items():
        for choice in choices:
            variant = " or ".join(get_args(choice.model_fields["name"].annotation)) if len(choices) > 1 else ""
            variant = IMPORT_PATH if choice is CustomOptimizerConfig else variant
            lines = [row for row in rows(choice, f"{name}.") if not (variant and f"`{name}.name`" in row.split("|")[1])]
            text += table(f"{name}: {variant}" if variant else name, lines)
    shown = {}
    for task in BUILT_IN:
        model, data = section_types(task)
        shown[task] = [*rows(model, "model."), *rows(data, "data.")]
        if task == "dpo":
            text += table("task: dpo, beside the keys of lm", [row for row in shown[task] if row not in shown["lm"]])
        else:
            text += table(f"task: {task}", shown[task])
    return text


if __name__ == "__main__":
    print(reference(), end="")
