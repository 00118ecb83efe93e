"""The gauges that a driver sets, against the Grafana dashboard and the manual. No Ray is started."""

import json
import re
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
from ray.util.metrics import Gauge

from raynpu.accelerators.npu import smi
from raynpu.launch.ray.metrics import RunMetrics
from tests.support.runs import ROOT

DASHBOARD = json.loads((ROOT / "configs/cluster/grafana.json").read_text())
STEP = {"step": 7, "train/loss": 2.5, "train/lr": 0.1, "perf/goodput": 0.9, "perf/mfu": 0.4}
STEP |= {"perf/tokens_per_s": 4096.0, "perf/samples_per_s": 8.0}


@pytest.fixture
def published(monkeypatch):
    """What Ray's own gauges have accepted, as the name that Prometheus sees, the labels and the value."""
    accepted = []
    set_gauge = Gauge.set

    def record(gauge, value, tags):
        set_gauge(gauge, value, tags)
        accepted.append((f"ray_{gauge.info['name']}", tags, value))

    monkeypatch.setattr(Gauge, "set", record)
    return accepted


def test_a_step_publishes_the_metrics_that_it_has(published):
    RunMetrics("a").step({"step": 3, "train/loss": 2.5, "train/lr": 0.1})
    assert published == [("ray_raynpu_step", {"run": "a"}, 3), ("ray_raynpu_loss", {"run": "a"}, 2.5)]


def test_a_reading_has_its_node_and_chip_and_any_name_is_a_label(published):
    RunMetrics('昇腾 "50%"').readings("主机/ab12", {"npu_3_power_usage_watts": 90.0, "npu_11_power_usage_watts": 95.0})
    found = [([unquote(labels[key]) for key in ("run", "node", "chip")], value) for _, labels, value in published]
    assert found == [(['昇腾 "50%"', "主机/ab12", "3"], 90), (['昇腾 "50%"', "主机/ab12", "11"], 95)]


def test_the_dashboard_and_the_manual_have_each_metric_with_its_labels_and_no_other(published, monkeypatch):
    chip = SimpleNamespace(
        logical_id=0, utilization=0.5, memory_used_mb=1, memory_total_mb=2, power_w=3, temperature_c=4
    )
    monkeypatch.setattr(smi, "query_chips", lambda _: [chip])
    readings = smi.telemetry([0])
    metrics = RunMetrics("a")
    metrics.readings("host", readings)
    assert len(published) == len(readings)
    metrics.step(STEP)
    labels_of = {name: set(labels) for name, labels, _ in published}

    def named_in(query):
        (name,) = re.findall(r"ray_\w+", query)
        listed = re.findall(r"(?:by \(|, (?=\w+\)$))([\w, ]+)\)", query)
        return name, {*re.findall(r"\w+(?==~|}})", query), *re.findall(r"\w+", " ".join(listed))}

    targets = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
    assert dict(named_in(f"{target['expr']} {target['legendFormat']}") for target in targets) == labels_of
    variables = {each["name"]: each for each in DASHBOARD["templating"]["list"]}
    for name, labels in (named_in(each["query"]) for each in variables.values() if each["type"] == "query"):
        assert labels and labels <= labels_of[name]
    assert set(re.findall(r"\${?(\w+)", json.dumps(DASHBOARD))) == variables.keys()
    assert set(re.findall(r"`(ray_raynpu\w+)`", (ROOT / "docs/monitoring.md").read_text())) == labels_of.keys()
