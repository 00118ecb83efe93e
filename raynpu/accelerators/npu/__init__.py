"""Support for Huawei Ascend NPUs. Only `device`, `gelu` and `profiler` import torch or torch_npu."""
