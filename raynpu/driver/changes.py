"""Compares a resumed run's config with the config in its checkpoint."""

from typing import Any

from pydantic import ValidationError

from raynpu.config.epochs import in_steps
from raynpu.config.layers import Tree, flatten
from raynpu.config.schema import Config
from raynpu.driver.plan import Plan
from raynpu.optim.schedules import rate_factor
from raynpu.redaction import redact_all

_MOST_CHARACTERS = 80
# In these sections, a key that only one of the two configs has counts as a change.
_OPEN_SECTIONS = (
    *("schedule.", "optimizer.", "data.label_map."),
    *("model.config.", "model.extra_config.", "model.generation.", "model.decoder.", "model.segformer."),
)


def changed_settings(stored: Tree, plan: Plan) -> dict[str, list[Any]]:
    """Returns `[old, new]` for each changed key. Outside `_OPEN_SECTIONS`, a key that `stored` lacks is ignored."""
    then = dict(flatten(redact_all(stored)))
    now = dict(flatten(redact_all(plan.config.plain())))
    one_sided = [key for key in [*then, *now] if key.startswith(_OPEN_SECTIONS)]
    keys = [key for key in now if key in then] + one_sided
    # A path to the run's copy of its tokenizer, or on a branch to the parent's copy, is no change.
    copies = tuple(f"/{name}/tokenizer" for name in (plan.config.run.name, then.get("run.name")))
    if str(now.get("data.tokenizer")).endswith(copies):
        keys = [key for key in keys if key != "data.tokenizer"]
    return {key: [then.get(key), now.get(key)] for key in keys if then.get(key) != now.get(key)}


def describe_changes(stored: Tree, plan: Plan, step: int) -> str:
    """Returns the log's sentences about the changed settings, or an empty string."""
    changes = changed_settings(stored, plan)
    if not changes:
        return ""
    listed = ", ".join(f"{key} {short(then)} -> {short(now)}" for key, (then, now) in changes.items())
    return f" Changed settings: {listed}.{_rate_jump(stored, plan, step + 1)}"


def _rate_jump(stored: Tree, plan: Plan, step: int) -> str:
    """Returns a sentence about the learning rate at `step` if the new config changes it."""

    def rate(config: Config) -> float:
        config = in_steps(config, plan.samples)
        return config.optimizer.lr * rate_factor(config.schedule, step, config.train.steps or 0)

    try:
        then = rate(Config.model_validate(stored))
        now = rate(plan.config)
    except ValidationError:
        return ""
    is_jump = f"{then:.3g}" != f"{now:.3g}" and step <= plan.steps
    return f" The learning rate of step {step} is {now:.3g}, where it would have been {then:.3g}." if is_jump else ""


def short(value: object) -> str:
    """Formats a value for a message, and keeps only the end of a long one."""
    text = "null" if value is None else str(value)
    return text if len(text) <= _MOST_CHARACTERS else f"...{text[-_MOST_CHARACTERS:]}"
