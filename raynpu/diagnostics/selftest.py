"""Tests the cluster's collectives through the backend that training uses, and names the rank at fault."""

from __future__ import annotations

import json
import os
import re
import socket
import statistics
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any, cast

from raynpu.accelerators.npu import environment
from raynpu.api import driver_imports
from raynpu.config.layers import Layer
from raynpu.config.loading import load_config
from raynpu.diagnostics.results import RankResult
from raynpu.distributed.rank_info import RankInfo
from raynpu.driver.recovery.attempt import Attempt
from raynpu.driver.signals import stop_requests
from raynpu.errors import Interrupted
from raynpu.launch.choice import run_as_driver
from raynpu.launch.launcher import Launcher
from raynpu.redaction import redact_all
from raynpu.tracking.console import Console
from raynpu.training.job import Job
from raynpu.training.messages import Message, Started, Warned

# `workers: auto` takes no more workers than the batch has samples, so a huge batch lets it take every device.
_DEFAULTS = {"recovery.hang_timeout_s": 60, "train.batch_size": 2**20}
# A device is slow below this fraction of the median rate.
_SLOW_DEVICE = 0.5
# A link is slow above this multiple of the median round trip, if that is also long enough to notice.
_SLOW_LINK = 5.0
_NOTICEABLE_S = 0.01


def selftest(layers: list[Layer], acceptance: bool) -> dict[str, Any]:
    """Runs the self-test and returns its JSON report. `acceptance` adds fused operators, families and training."""
    # HCCL's own error names the cause of a failed connection, so the test waits for that.
    timeout = {"recovery.slow_phase_timeout_s": environment.connect_timeout_s(os.environ) + 60}
    report = run_as_driver(load_config(layers, defaults=[_DEFAULTS, timeout]), partial(_test, layers, acceptance))
    return {"format_version": 1, "passed": not report["problems"], **redact_all(report)}


def _test(layers: list[Layer], acceptance: bool, launcher: Launcher) -> dict[str, Any]:
    config = launcher.config
    console = Console()
    started: dict[int, dict[str, object]] = {}

    def on_message(info: RankInfo, message: Message) -> None:
        if isinstance(message, Started):
            started[info.rank] = message.model_dump()
        elif isinstance(message, Warned):
            console.warn(message.text)

    launcher.request()
    with stop_requests() as interrupted:
        ranks = launcher.await_ranks(console.say, interrupted)
        console.say(f"Testing {len(ranks)} x {ranks[0].device}.")
        attempt = Attempt(
            launcher, ranks, Job("raynpu.diagnostics.collectives:run", config.plain(), {"acceptance": acceptance})
        )
        attempt.run(on_message, interrupted)
        if interrupted():
            raise Interrupted("The self-test was interrupted.")
    if attempt.failure and attempt.failure.cause == "input":
        raise attempt.failure.as_error()
    report = _report(attempt, started)
    if acceptance and all(problem["kind"] in ("slow", "fused", "verify") for problem in report["problems"]):
        with driver_imports(config):
            from raynpu.diagnostics.acceptance import compare_training_with_cpu

            report["training"] = compare_training_with_cpu(layers, launcher, len(ranks))
        report["problems"] += [_problem(None, "training", run["fault"]) for run in report["training"] if run["fault"]]
    return report


def anonymize_report(report: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of the report that can be shared: it has no host names, addresses or home folder."""
    text = json.dumps(report).replace(json.dumps(str(Path.home()) + "/")[1:-1], "~/")
    names = {device["node"]: f"node-{device['node_rank']}" for device in report["devices"]}
    names |= {
        name.partition("/")[0]: "host" for name in [*names, socket.gethostname()] if name.partition("/")[0] not in names
    }
    for name in sorted(names, key=len, reverse=True):
        text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])(?!\":)", names[name], text)
    addresses = r"(?<![\w.])(\d{1,3}\.){3}\d{1,3}(?![\w.]\d)|(?<![\w:])[0-9a-f]{0,4}(:[0-9a-f]{0,4}){2,7}(?![\w:])"
    # A version such as the driver's 24.1.0.1 looks like an address.
    return dict(json.loads(re.sub(addresses, "ADDRESS", text))) | {"versions": report["versions"]}


def _report(attempt: Attempt, started: dict[int, dict[str, object]]) -> dict[str, Any]:
    """Combines the ranks' results, or the attempt's failure, into the report."""
    ranks = attempt.ranks
    failure = attempt.failure
    results = [] if failure else [cast(RankResult, attempt.outcomes[info.rank]) for info in ranks]
    devices = [
        {name: getattr(info, name) for name in ("rank", "node", "node_rank", "device_id")}
        | {name: started.get(info.rank, {}).get(name) for name in ("device", "chip")}
        | (_speeds(results[info.rank]) if results else {})
        for info in ranks
    ]
    first = started.get(0, {})
    report = {
        "workers": len(ranks),
        "backend": first.get("backend"),
        "versions": first.get("versions"),
        "devices": devices,
    }
    if failure:
        kind = "stuck" if failure.is_hang else "failed"
        return report | {
            "checks": [],
            "timings": [],
            "fused": {},
            "speed": None,
            "verify": [],
            "problems": [_problem(failure.rank, kind, str(failure))],
        }
    checks = [
        {
            "collective": check["collective"],
            "dtype": check["dtype"],
            "passed": not any(r["checks"][i]["wrong"] for r in results),
        }
        for i, check in enumerate(results[0]["checks"])
    ]
    fused = [
        _problem(info, "fused", f"On {info}, the fused {name} would be switched off: {fault}.")
        for info, result in zip(ranks, results, strict=True)
        for name, fault in result["fused"].items()
        if fault
    ]
    families = [_problem(ranks[0], "verify", family["fault"]) for family in results[0]["verify"] if family["fault"]]
    problems = _wrong_ranks(ranks, results) + _slow_ranks(ranks, results) + fused + families
    return report | {
        "checks": checks,
        "timings": results[0]["timings"],
        "fused": results[0]["fused"],
        "speed": results[0]["speed"],
        "verify": results[0]["verify"],
        "problems": problems,
    }


def _speeds(result: RankResult) -> dict[str, float | None]:
    return {f"{name}_tflops": rate for name, rate in result["tflops"].items()} | {"link_s": result["link_s"]}


def _wrong_ranks(ranks: list[RankInfo], results: list[RankResult]) -> list[dict[str, object]]:
    """Blames the ranks whose data reaches everyone wrong or, if there are none, those that received wrong data."""
    receivers_of: defaultdict[int, set[int]] = defaultdict(set)
    failed: defaultdict[int, list[str]] = defaultdict(list)
    for rank, result in enumerate(results):
        for check in result["checks"]:
            if not check["wrong"]:
                continue
            failed[rank].append(f"{check['collective']} in {check['dtype']}")
            if check["collective"] in ("all_gather", "all_to_all"):
                for source in check["wrong"]:
                    if source is not None:
                        receivers_of[source].add(rank)
    everyone = set(range(len(ranks)))
    # With two ranks, one wrong arrival could be either end's fault, so the sender's own copy must be wrong too.
    senders = [s for s, receivers in receivers_of.items() if len(receivers) > 1 and receivers | {s} == everyone]
    if senders:
        return [
            _problem(ranks[rank], "wrong", f"Worker {ranks[rank]} sends wrong data to every rank.") for rank in senders
        ]
    return [
        _problem(ranks[rank], "wrong", f"Worker {ranks[rank]} got wrong data in {len(names)} checks, first {names[0]}.")
        for rank, names in failed.items()
    ]


def _slow_ranks(ranks: list[RankInfo], results: list[RankResult]) -> list[dict[str, object]]:
    """Blames the ranks whose matrix products, or whose links to both neighbours, are far slower than the median."""
    usual = {name: statistics.median_high(r["tflops"].get(name, 0) for r in results) for name in results[0]["tflops"]}
    links = [result["link_s"] or 0.0 for result in results]
    slow_link = max(_SLOW_LINK * statistics.median_low(links), _NOTICEABLE_S)
    problems = []
    for info, result in zip(ranks, results, strict=True):
        share = min(rate / (usual.get(name) or rate) for name, rate in result["tflops"].items())
        if share < _SLOW_DEVICE:
            problems.append(
                _problem(info, "slow", f"Worker {info} multiplies matrices at {share:.0%} of the usual rate.")
            )
        # One slow link is normal at the boundary between two nodes. If both are slow, the rank is the cause.
        elif min(links[info.rank], links[info.rank - 1]) > slow_link:
            problems.append(_problem(info, "slow", f"Worker {info} has slow links to both of its neighbours."))
    return problems


def _problem(info: RankInfo | None, kind: str, text: str) -> dict[str, object]:
    place = {"rank": info.rank, "node": info.node, "device_id": info.device_id} if info else {}
    return {"kind": kind, "text": text, **place}
