"""One class for each kind of device. Importing this package imports neither torch nor torch_npu."""
