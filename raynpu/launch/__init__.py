"""Gets devices and starts ranks on them: on this machine, under torchrun, or on Ray. Only `ray` imports Ray."""
