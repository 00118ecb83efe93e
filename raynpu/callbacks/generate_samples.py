"""Continues prompts with a language model while it trains."""

from functools import partial
from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveInt, validate_call
from transformers import GenerationMixin

from raynpu.callbacks.base import Callback, Run
from raynpu.errors import InputError
from raynpu.models.causal_lm.generation import Prompter, Sampling
from raynpu.tasks.base import has_evaluation
from raynpu.tasks.lm.task import LanguageModelTask


class GenerateSamples(Callback):
    """Continues some prompts during training, and stores the texts under `artifacts/samples/` and in MLflow.

    Args:
        prompts: One or more texts. With `data.format=chat`, each is a user's message.
        every: The number of steps between samples. By default they are generated after each evaluation.
        tokens: The most tokens to add to each prompt.
        temperature: The sampling temperature. 0 always takes the likeliest token.

    Raises:
        InputError: The model is not a language model from transformers, or the run has neither `every` nor evaluations.

    Example:
        >>> samples = {"name": raynpu.GenerateSamples, "arguments": {"prompts": ["The "], "every": 500}}
        >>> raynpu.train("recipe.yaml", {"callbacks": [samples]})
    """

    @validate_call
    def __init__(
        self,
        prompts: Annotated[list[str], Field(min_length=1)],
        every: PositiveInt | None = None,
        tokens: PositiveInt = 64,
        temperature: NonNegativeFloat = 0.8,
    ) -> None:
        self._prompts = prompts
        self._every = every
        self._sampling = Sampling(tokens, temperature)

    def before_training(self, run: Run) -> None:
        task = run.task
        if not isinstance(task, LanguageModelTask) or not isinstance(run.model, GenerationMixin):
            raise InputError(f"GenerateSamples needs a language model from transformers, unlike {task.config.task}.")
        if self._every is None and (not task.config.eval.enabled or not has_evaluation(task)):
            raise InputError("GenerateSamples needs `every` in a run that has no evaluations.")
        self._tokenizer = task.tokenizer
        self._prompter = Prompter(task.tokenizer, task.config.data.format == "chat")

    def after_step(self, run: Run) -> None:
        if self._every and run.step % self._every == 0:
            self._generate(run)

    def after_evaluation(self, run: Run) -> None:
        if self._every is None:
            self._generate(run)

    def _generate(self, run: Run) -> None:
        texts = []
        # Sharded weights take part in every forward pass, so all ranks generate.
        for prompt in map(self._prompter.encode, self._prompts):
            continuation = partial(self._prompter.continue_tokens, prompt=prompt, sampling=self._sampling)
            texts.append(self._tokenizer.decode(prompt + run.infer(continuation)))
        run.log_text("samples", "\n\n".join(texts))
