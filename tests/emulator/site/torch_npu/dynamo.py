"""Stand-ins for ``torch.compile``'s back ends. Each runs the graph as it is, or refuses as the real one does."""

from importlib import metadata

import torch

_ATTENTION = ("scaled_dot_product_attention", "npu_fusion_attention")
_inductor = torch._TorchCompileInductorWrapper.__call__


def _npu_backend_entrypoint(gm, example_inputs, **kwargs):
    """TorchAir, which dynamo finds through the package's entry point."""
    if any(name in str(node.target) for node in gm.graph.nodes for name in _ATTENTION):
        raise NotImplementedError("torch.ops.npu.npu_fusion_attention_v3 ge_converter is not implemented!")
    return gm.forward


def inductor(self, gm, example_inputs, **kwargs):
    if not any(isinstance(value, torch.Tensor) and value.device.type == "npu" for value in example_inputs):
        return _inductor(self, gm, example_inputs, **kwargs)
    # Raises unless Triton-Ascend is installed.
    metadata.version("triton-ascend")
    return gm.forward
