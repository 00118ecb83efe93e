"""Which ATen operators the real torch_npu would run on the CPU, as its wheel tells."""

import re
import zipfile

import torch
from ruamel.yaml import YAML

_COMPOSITE = ("CompositeImplicitAutograd", "CompositeExplicitAutograd")


class Wheel:
    def __init__(self, path):
        with zipfile.ZipFile(path) as wheel:
            listed = YAML(typ="safe").load(wheel.read("torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"))
            library = wheel.read("torch_npu/lib/libtorch_npu.so")
        entries = [*listed["supported"], *listed["autograd"]]
        self._kernels = {(entry["func"] if isinstance(entry, dict) else entry).partition("(")[0] for entry in entries}
        # These have a kernel, which warns and then calls the CPU's.
        self._warned = {name.decode() for name in re.findall(rb"CAUTION: The operator '?aten::(\w+)", library)}

    def falls_back(self, qualified_name):
        """Takes a name such as `aten::add.Tensor`."""
        namespace, _, name = qualified_name.partition("::")
        base = name.partition(".")[0]
        if namespace != "aten":
            return False
        if base in self._warned:
            return True
        if name in self._kernels or any(_has_kernel(qualified_name, key) for key in _COMPOSITE):
            return False
        # torch derives such an operator from others, and one with a CPU kernel from its form with `out=`.
        is_derived = _has_kernel(qualified_name, "CompositeExplicitAutogradNonFunctional")
        if is_derived and not _has_kernel(qualified_name, "CPU"):
            return False
        outs = (kernel.partition(".") for kernel in self._kernels)
        return not (is_derived and any(each == base.removesuffix("_") and "out" in form for each, _, form in outs))


def _has_kernel(qualified_name, key):
    return torch._C._dispatch_has_kernel_for_dispatch_key(qualified_name, key)
