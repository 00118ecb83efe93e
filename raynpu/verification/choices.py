"""Gives the reference the device's random draws and its choices among ties, in which two devices rightly differ."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from raynpu.verification.trace import Trace, on_host

_DRAWS = {
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "multinomial", "poisson"),
    *("bernoulli", "bernoulli_", "normal", "normal_", "uniform_", "random_", "exponential_"),
}
_DROPOUTS = {functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d}
# The place of `dropout_p` among the arguments of `scaled_dot_product_attention`.
_ATTENTION_DROPOUT = 4


def switch_off_hidden_dropout(model: nn.Module) -> None:
    """Switches off the dropout that torch's own attention and recurrent layers draw inside one operator."""
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention | nn.RNNBase):
            module.dropout = 0.0


class SharedChoices(TorchFunctionMode):
    """Shares draws and choices through the trace that `current` returns, and does nothing while that is None."""

    def __init__(self, current: Callable[[], Trace | None]) -> None:
        super().__init__()
        self._current = current

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if (trace := self._current()) is None:
            return function(*args, **kwargs)
        if name == "scaled_dot_product_attention":
            # Its mask cannot be read, so both sides go without.
            if len(args) > _ATTENTION_DROPOUT:
                return function(*args[:_ATTENTION_DROPOUT], 0.0, *args[_ATTENTION_DROPOUT + 1 :], **kwargs)
            return function(*args, **kwargs | {"dropout_p": 0.0})
        if function in _DROPOUTS and kwargs["training"] and kwargs["p"]:
            return args[0] * trace.shared(function(torch.ones_like(args[0]), **kwargs))
        result = function(*args, **kwargs)
        if name in _DRAWS and trace.leader:
            result.detach().copy_(trace.shared(result))
        elif name in _DRAWS:
            trace.shared(result)
        elif name == "topk" and args:
            return _shared_top_k(trace, args[0], kwargs.get("dim", args[2] if len(args) > 2 else -1), result)
        return result


def _shared_top_k(trace: Trace, scores: Tensor, axis: int, own: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Returns the device's choice. The two sides compare the scores that each chose, which a tie leaves equal."""
    chosen = on_host(scores).gather(axis, on_host(own[1])).sort(axis).values
    trace.record(f"a top-k in {trace.module}", chosen, trace.module, "the scores that its top-k chose")
    indices = trace.shared(own[1])
    return torch.return_types.topk((scores.gather(axis, indices), indices)) if trace.leader else own
