"""Checks each node's software and devices, the storage and MLflow. It must work where `import torch` fails."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

from raynpu.accelerators.check import Check
from raynpu.accelerators.npu import installation, network_checks, node_checks, software_checks
from raynpu.config.paths import in_job_upload
from raynpu.config.schema import Config
from raynpu.errors import InputError
from raynpu.launch.answers import Answer, Node
from raynpu.launch.bad_devices import BadDevices
from raynpu.launch.nodes import ask_each_node, bad_devices_of
from raynpu.redaction import redact
from raynpu.run.folder import RunFolder
from raynpu.storage import Location
from raynpu.tracking.mlflow.uploader import tracking_uri

_SHARE_STORAGE = "Set run.storage to a path that every node mounts and may write to, or to a URI."
_CHIP_CHECKS = (software_checks.IMPORT_CHECK, "devices open", "chip health")


@dataclass(frozen=True)
class _Findings:
    """What one node reports about itself."""

    ascend: list[Check]
    has_chips: bool
    versions: dict[str, str]
    sees_storage: bool
    ports: list[network_checks.Port] | None


def run_doctor_checks(config: Config) -> list[tuple[str, Check]]:
    """Runs all checks. Returns each with the name of the node that it is about, or with "cluster"."""
    with bad_devices_of(config.cluster, config.run.storage) as bad, _probe(config.run.storage) as (probe, storage):
        answers = ask_each_node(config.cluster, partial(_examine_node, probe, config.cluster.device == "npu"))
        verdicts = _review_bad_devices(bad, answers)
    found = {answer.node.name: answer.value for answer in answers if answer.value}
    some_have_chips = any(findings.has_chips for findings in found.values())
    checks = [(answer.node.name, check) for answer in answers for check in _checks_of(answer, some_have_chips)]
    checks += verdicts
    with_chips = {name: findings.ports for name, findings in found.items() if findings.has_chips}
    checks += [(name, network_checks.check_ports(ports, len(with_chips) > 1)) for name, ports in with_chips.items()]
    if known := {name: ports for name, ports in with_chips.items() if ports and any(port.link for port in ports)}:
        checks.append(("cluster", network_checks.compare_tls(known)))
    if len(found) > 1:
        checks.append(("cluster", node_checks.compare_versions({name: f.versions for name, f in found.items()})))
    unseen_on = [name for name, findings in found.items() if not findings.sees_storage]
    if storage.status == "ok" and unseen_on:
        storage = Check("storage", "fail", f"{storage.detail}, but not seen on {', '.join(unseen_on)}", _SHARE_STORAGE)
    checks.append(("cluster", storage))
    if config.mlflow.enabled:
        checks.append(("cluster", _check_mlflow(config)))
    return [(where, replace(check, detail=redact(check.detail))) for where, check in checks]


def _review_bad_devices(bad: BadDevices, answers: list[Answer[_Findings]]) -> list[tuple[str, Check]]:
    """Clears the devices that jobs have marked as bad if their node's chips pass, and returns a check for each."""
    verdicts = []
    for place, reason in bad.read().items():
        findings = next((answer.value for answer in answers if answer.node.name == place.node), None)
        if findings and all(check.status != "fail" for check in findings.ascend if check.name in _CHIP_CHECKS):
            bad.clear(place)
            check = Check("bad device", "ok", f"{place} passes, and jobs may use it again. It was set aside: {reason}")
        else:
            fix = "Mend what fails on this node, and run `raynpu doctor` again."
            check = Check("bad device", "fail", f"{place} stays set aside: {reason}", fix)
        verdicts.append((place.node, check))
    return verdicts


def _examine_node(probe: str | None, wants_npu: bool, node: Node) -> _Findings:
    """Checks the node that it runs on. `probe` is the address of a file that the node should see in the storage."""
    is_ascend = wants_npu or bool(node.npus) or node_checks.is_ascend_node()
    try:
        sees_storage = probe is not None and Location.parse(probe).exists()
    except (OSError, InputError):
        sees_storage = False
    checks = node_checks.check_node(ray_npu_count=node.npus) if is_ascend else []
    if any(check.name == software_checks.IMPORT_CHECK and check.status == "ok" for check in checks):
        checks.append(software_checks.check_devices_open(timeout_s=120))
    has_chips = bool(node.npus or installation.device_files(installation.ROOT))
    ports = network_checks.query_ports() if has_chips else None
    return _Findings(checks, has_chips, node_checks.versions(), sees_storage, ports)


def _checks_of(answer: Answer[_Findings], some_have_chips: bool) -> list[Check]:
    """Returns the checks to show for one node's answer."""
    findings = answer.value
    if findings is None:
        return [Check("node", "fail", str(answer.error), "Install raynpu in the Python that runs Ray on this node.")]
    versions = findings.versions
    installed = ", ".join(f"{name} {version}" for name, version in versions.items() if version != installation.ABSENT)
    missing = [name for name in ("torch", "transformers") if versions[name] == installation.ABSENT]
    software = Check("software", "ok", installed)
    if missing:
        software = Check("software", "fail", f"{' and '.join(missing)} missing", "Run `make install` on this node.")
    # A head often runs the workers' image without having their chips.
    if not findings.ascend or (some_have_chips and not findings.has_chips):
        return [software, Check("ascend", "ok", "no NPU on this node, so its Ascend checks are left out")]
    return [software, *findings.ascend]


@contextmanager
def _probe(storage: str) -> Iterator[tuple[str | None, Check]]:
    """Writes a temporary file for the nodes to look for. Yields its address, or None, and the storage's check."""
    try:
        probe = Location.parse(storage) / f".doctor-{uuid.uuid4().hex}"
        probe.write([b"probe"])
    except (OSError, InputError) as error:
        yield None, Check("storage", "fail", f"cannot write to {storage}: {error}", _SHARE_STORAGE)
        return
    try:
        if probe.is_local and in_job_upload(probe.path):
            yield None, Check("storage", "fail", f"{probe.parent} vanishes with the job's upload", _SHARE_STORAGE)
        else:
            yield probe.address, Check("storage", "ok", f"{probe.parent} is writable")
    finally:
        with suppress(OSError):
            probe.delete()


def _check_mlflow(config: Config) -> Check:
    fix = "Start the server or correct mlflow.uri. Jobs train without it, and `raynpu sync` delivers their records."
    try:
        uri = tracking_uri(config.mlflow, RunFolder(Location.parse(config.run.storage) / "doctor"))
        if uri.startswith("sqlite:///") and not os.path.exists(uri.removeprefix("sqlite:///")):
            return Check("mlflow", "ok", f"the first job will create {uri}")
        from raynpu.tracking.mlflow.models import ping

        ping(uri)
    except Exception as error:  # MLflow passes on the errors of every store and transport.
        if "Host header" in str(error):
            fix = "Add this host name, with its port, to the server's MLFLOW_SERVER_ALLOWED_HOSTS."
        return Check("mlflow", "fail", " ".join(str(error).split())[:300], fix)
    return Check("mlflow", "ok", f"{uri} answers")
