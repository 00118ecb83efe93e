"""The ``npu`` backend of ``torch.compile``, which dynamo finds through the package's entry point."""


def _npu_backend_entrypoint(gm, example_inputs, **kwargs):
    return gm.forward
