"""A stand-in for hccn_tool answers in the form that Huawei's guides show."""

import pytest

from raynpu.accelerators.npu.network_checks import check_ports, compare_tls, query_ports

HEALTHY = {
    "link": "link status: UP",
    "net_health": "net health status: Success",
    "gateway": "default gateway:192.0.2.1, Iface:eth0",
    "tls": "dev_id:0, tls switch[0](0:disable, 1:enable), tls preconfigured[1](0:non-preset, 1:preset)",
}


@pytest.fixture
def ports(tmp_path, monkeypatch):
    """Of a node with the chips 4 and 10, of which the second gives the `changed` answers."""
    tools = tmp_path / "usr/local/Ascend/driver/tools"
    tools.mkdir(parents=True)
    (tmp_path / "dev").mkdir()
    (tools / "hccn_tool").write_text(f'#!/bin/sh\nexec /bin/cat "{tools}/$2$3"\n')
    (tools / "hccn_tool").chmod(0o755)
    monkeypatch.setenv("PATH", "")

    def query(**changed):
        for chip, answers in ((4, HEALTHY), (10, HEALTHY | changed)):
            (tmp_path / f"dev/davinci{chip}").touch()
            for option, answer in answers.items():
                (tools / f"{chip}-{option}").write_text(answer + "\n")
        return query_ports(tmp_path)

    return query


@pytest.mark.parametrize(
    ("changed", "alone", "among_others", "said"),
    [
        ({}, "ok", "ok", "2 links are up"),
        ({"net_health": "net health status: Init"}, "ok", "ok", "2 links are up"),
        ({"link": "link status: DOWN"}, "warn", "fail", "link is down on chip 10"),
        ({"net_health": "net health status: Receive timeout"}, "warn", "fail", "'Receive timeout' on chip 10"),
        ({"gateway": "Device 10 has no gateway set"}, "warn", "warn", "no gateway on chip 10"),
    ],
)
def test_a_bad_port_fails_only_where_nodes_must_talk(ports, changed, alone, among_others, said):
    checks = [check_ports(ports(**changed), spans_nodes) for spans_nodes in (False, True)]
    assert [check.status for check in checks] == [alone, among_others] and said in checks[1].detail


def test_tls_must_be_the_same_on_all_chips(ports):
    no_certificate = ports(tls="No certificate found")
    on = ports(tls=HEALTHY["tls"].replace("switch[0]", "switch[1]"))
    assert compare_tls({"a": ports(), "b": no_certificate}).status == "ok"
    check = compare_tls({"a": ports(), "b": on})
    assert check.status == "fail" and "chip 10 of b" in check.detail


def test_a_missing_tool_is_a_warning(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert check_ports(query_ports(tmp_path), spans_nodes=True).status == "warn"
