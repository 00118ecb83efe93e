"""Makes a tiny model's steps take as long as a real one's, without taking the cores."""

import time

import raynpu


class WaitInEachStep(raynpu.Callback):
    """Waits for three seconds, as a host does for its device."""

    def after_step(self, run):
        time.sleep(3)
