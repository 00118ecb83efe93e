"""How the self-test reads its ranks' findings, and doctor where torch does not import."""

import json

from raynpu.diagnostics import doctor, selftest
from raynpu.launch.answers import Answer, Node
from raynpu.launch.local import local_rank_info
from tests.support.runs import run_raynpu

SEATS = [local_rank_info("npu", rank, 4) for rank in range(4)]


def test_a_rank_that_sends_wrong_data_is_blamed_and_not_its_receivers():
    checks = [
        {"collective": "all_gather", "dtype": "fp32", "wrong": [2]},
        {"collective": "all_reduce", "dtype": "fp32", "wrong": [None]},
    ]
    assert [problem["rank"] for problem in selftest._wrong_ranks(SEATS, [{"checks": checks}] * 4)] == [2]


def test_two_slow_links_blame_the_rank_between_them_and_one_blames_none():
    def blamed(links):
        return [
            problem["rank"]
            for problem in selftest._slow_ranks(SEATS, [{"tflops": {"fp32": 1}, "link_s": s} for s in links])
        ]

    assert blamed([0.1, 0.001, 0.001, 0.1]) == [0] and blamed([0.001, 0.1, 0.001, 0.1]) == []


def test_the_report_loses_names_and_addresses_and_keeps_versions():
    report = {
        "versions": {"driver": "24.1.0.1"},
        "devices": [{"node": "atlas-7.lab/ab12cd34", "node_rank": 1}],
        "problems": [
            {"text": "rank 3 (node atlas-7.lab/ab12cd34): atlas-7.lab lost [10.1.2.3]:600, fe80::1a:2b and 10.0.0.9."}
        ],
    }
    clean = selftest.anonymize_report(report)
    assert clean["problems"][0]["text"] == "rank 3 (node node-1): host lost [ADDRESS]:600, ADDRESS and ADDRESS."
    assert clean["versions"] == report["versions"] and "atlas" not in json.dumps(clean)


def test_doctor_runs_beside_the_real_torch_npu_without_cann(real_torch_npu):
    done = run_raynpu("doctor", "cluster.launcher=local", env={"PYTHONPATH": str(real_torch_npu)})
    failures = [line for line in done.stdout.splitlines() if line.startswith("FAIL")]
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert any("CANN" in line for line in failures) and all("Fix: " in line for line in failures)


def test_doctor_names_storage_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    done = run_raynpu("doctor", "cluster.launcher=local", f"run.storage={tmp_path}/file/runs", "mlflow.enabled=false")
    assert done.returncode == 1 and "cannot write to" in done.stdout


def test_doctor_names_a_node_that_lacks_torch_or_does_not_answer():
    node = Node("far", "127.0.0.1", 0)
    versions = {"torch": "absent", "transformers": "5.0"}
    bare = doctor._checks_of(Answer(node, doctor._Findings([], False, versions, True, None)), False)[0]
    (silent,) = doctor._checks_of(Answer(node, error="no answer within 240 s"), False)
    assert (bare.status, bare.detail) == ("fail", "torch missing") and "make install" in bare.fix
    assert (silent.status, silent.detail) == ("fail", "no answer within 240 s") and silent.fix
