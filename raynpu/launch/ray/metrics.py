"""Publishes a run's progress and its NPUs' readings as Ray metrics, for Prometheus to scrape."""

import re
from urllib.parse import quote

from ray.util.metrics import Gauge

# Maps a metric's name in the run's records to its gauge's name and description. Ray prefixes the name with `ray_`.
_STEP_GAUGES = {
    "step": ("raynpu_step", "The last finished step."),
    "train/loss": ("raynpu_loss", "The training loss."),
    "perf/tokens_per_s": ("raynpu_tokens_per_second", "Tokens a second, over all workers."),
    "perf/samples_per_s": ("raynpu_samples_per_second", "Samples a second, over all workers."),
    "perf/mfu": ("raynpu_mfu", "Model FLOPs as a share of the devices' peak."),
    "perf/goodput": ("raynpu_goodput", "The share of the run's wall time that went into steps that were kept."),
}
_CHIP_GAUGES = {
    "utilization_percentage": "The use of the chip's AI cores.",
    "memory_usage_megabytes": "The chip's memory in use.",
    "memory_usage_percentage": "The chip's memory in use, as a share of all that it has.",
    "power_usage_watts": "The chip's power draw.",
    "temperature_celsius": "The chip's temperature.",
}
_READING = re.compile(r"npu_(\d+)_(\w+)")


class RunMetrics:
    """The gauges of one run. The driver creates them once it has joined Ray, and its node's agent exports them."""

    def __init__(self, run_name: str) -> None:
        self._run = _label(run_name)
        self._step_gauges = {key: Gauge(name, text, ("run",)) for key, (name, text) in _STEP_GAUGES.items()}
        self._chip_gauges = {
            key: Gauge(f"raynpu_npu_{key}", text, ("run", "node", "chip")) for key, text in _CHIP_GAUGES.items()
        }

    def step(self, values: dict[str, float]) -> None:
        """Publishes those of a step's metrics that have a gauge."""
        for key, gauge in self._step_gauges.items():
            if key in values:
                gauge.set(values[key], {"run": self._run})

    def readings(self, node: str, readings: dict[str, float]) -> None:
        """Publishes a node's readings, whose names hold the chip's logical id there, as `npu_3_power_usage_watts`."""
        for key, value in readings.items():
            if (match := _READING.fullmatch(key)) and (gauge := self._chip_gauges.get(match[2])):
                gauge.set(value, {"run": self._run, "node": _label(node), "chip": match[1]})


def _label(text: str) -> str:
    """Percent-encodes a name as in a URL, since Ray raises an error for a label that is not ASCII."""
    return quote(text, safe=" /=,+:@")
