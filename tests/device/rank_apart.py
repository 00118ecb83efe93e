"""The `raynpu` command, but a single rank gets a process of its own, so that it takes snapshots and can be killed."""

import runpy

from raynpu.launch import local


def _launcher(config, info):
    device, _ = local.local_devices(config)
    return local.LocalLauncher(config, device, local.local_pool(device, 1))


if __name__ == "__main__":
    local.InProcessLauncher = _launcher
    runpy.run_module("raynpu", run_name="__main__")
