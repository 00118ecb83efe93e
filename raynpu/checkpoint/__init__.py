"""One checkpoint format for every engine and worker count. docs/checkpoints.md specifies it.

It is not `torch.distributed.checkpoint`, for two reasons. That format pickles its metadata, whereas opening a
checkpoint here must run no code from it. It also describes a shard as a box of offsets and sizes, whereas ZeRO gives a
rank a range of a tensor's flattened elements. Shards here are such ranges, so no rank gathers anything to save.
"""
