"""What an emulated chip computes: CANN's operators and HCCL's collectives, on the CPU.

The library that is built from `../../cann` imports this in each process that opens a device.
"""
