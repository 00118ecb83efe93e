"""HCCL rank tables: versions 1.0 and 1.2, and the older `group_list` form."""

from raynpu.accelerators.npu.rank_table.placement import NodeFacts, Slot, align, build
from raynpu.accelerators.npu.rank_table.reader import is_rank_table, load, parse
from raynpu.accelerators.npu.rank_table.table import Device, RankTable, Server, SuperPod

__all__ = [
    "Device",
    "NodeFacts",
    "RankTable",
    "Server",
    "Slot",
    "SuperPod",
    "align",
    "build",
    "is_rank_table",
    "load",
    "parse",
]
