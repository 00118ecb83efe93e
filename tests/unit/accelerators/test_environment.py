import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raynpu.accelerators.npu.environment import (
    group_timeout_s,
    hccl_defaults,
    interface_of,
    log_pattern,
    runtime_defaults,
)
from raynpu.errors import InputError

CONNECT = "HCCL_CONNECT_TIMEOUT"
EXECUTE = "HCCL_EXEC_TIMEOUT"
RANGES = ("HCCL_HOST_SOCKET_PORT_RANGE", "HCCL_NPU_SOCKET_PORT_RANGE")


def defaults(env=None, eager=False, **options):
    of_runtime = runtime_defaults(env or {}, chip_name=options.get("chip_name"), eager=eager)
    options = {"rank_table": False, "interface": "eth1", "port_block": 0} | options
    return of_runtime | hccl_defaults(env or {}, **options)


def test_defaults():
    assert defaults(port_block=4) == {
        CONNECT: "600",
        EXECUTE: "1836",
        "HCCL_IF_BASE_PORT": "61256",
        "HCCL_HOST_SOCKET_PORT_RANGE": "61256-61319",
        "HCCL_NPU_SOCKET_PORT_RANGE": "63356-63419",
        "HCCL_SOCKET_IFNAME": "=eth1",
        "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True",
        "TASK_QUEUE_ENABLE": "1",
        "CPU_AFFINITY_CONF": "1",
    }


@settings(derandomize=True, deadline=None, database=None)
@given(st.sampled_from([CONNECT, EXECUTE]), st.integers(400, 7200), st.booleans())
def test_timeouts_stay_in_order_when_the_user_sets_one(name, seconds, rank_table):
    user = {name: str(seconds)}
    env = user | defaults(user, rank_table=rank_table)
    first_generation_execute = int(env[EXECUTE]) // 68 * 68
    assert env[name] == str(seconds)
    assert 300 <= int(env[CONNECT]) < first_generation_execute
    assert int(env[EXECUTE]) < group_timeout_s(user) == group_timeout_s(env)


@pytest.mark.parametrize(("rank_table", "least"), [(False, "120"), (True, "300")])
def test_connect_keeps_its_floor_under_a_short_execution_timeout(rank_table, least):
    assert defaults({EXECUTE: "60"}, rank_table=rank_table)[CONNECT] == least
    assert group_timeout_s({EXECUTE: "60"}) > int(least)


def test_an_execution_timeout_of_zero_means_never():
    assert defaults({EXECUTE: "0"})[CONNECT] == "600"
    assert group_timeout_s({EXECUTE: "0"}) > 7 * 24 * 3600


def test_jobs_on_different_chips_share_no_port():
    spans = [defaults(port_block=chip)[name].split("-") for chip in range(32) for name in RANGES]
    ports = [port for low, high in spans for port in range(int(low), int(high) + 1)]
    assert len(set(ports)) == len(ports)
    assert 60999 < min(ports) < max(ports) <= 65535


@pytest.mark.parametrize("chip", ["910A", "910B", "Ascend910ProB", "Ascend 910PremiumA", "310P3"])
def test_first_generation_chips_get_only_what_they_support(chip):
    env = defaults(chip_name=chip, port_block=4, eager=True)
    assert not env.keys() & RANGES
    assert (env["HCCL_IF_BASE_PORT"], env["TASK_QUEUE_ENABLE"]) == ("61256", "1")
    with pytest.raises(InputError, match="1 to 17340"):
        defaults({EXECUTE: "0"}, chip_name=chip)


@pytest.mark.parametrize("chip", ["910B3", "Ascend910", "Ascend910_9391"])
def test_later_chips_get_ranges_and_the_faster_queue(chip):
    env = defaults(chip_name=chip, eager=True)
    assert env.keys() >= set(RANGES)
    assert env["TASK_QUEUE_ENABLE"] == "2"


def test_nothing_that_the_user_set_is_set_again():
    assert defaults(defaults(), port_block=3, interface="other") == {}


@pytest.mark.parametrize(
    ("name", "value", "left_out"),
    [
        ("HCCL_IF_BASE_PORT", "50000", "HCCL_HOST_SOCKET_PORT_RANGE"),
        ("HCCL_HOST_SOCKET_PORT_RANGE", "auto", "HCCL_IF_BASE_PORT"),
        ("HCCL_HOST_SOCKET_PORT_RANGE", "50000,50010-50020", "HCCL_IF_BASE_PORT"),
        ("HCCL_IF_IP", "10.0.0.1", "HCCL_SOCKET_IFNAME"),
        ("HCCL_EVENT_TIMEOUT", "900", EXECUTE),
        ("PYTORCH_ALLOC_CONF", "max_split_size_mb:64", "PYTORCH_NPU_ALLOC_CONF"),
        ("ASCEND_LAUNCH_BLOCKING", "1", "TASK_QUEUE_ENABLE"),
    ],
)
def test_a_default_gives_way_to_a_related_variable(name, value, left_out):
    assert defaults({name: value}).keys() == defaults().keys() - {name, left_out}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        (CONNECT, "60"),
        (CONNECT, "7201"),
        (EXECUTE, "30m"),
        (EXECUTE, "-1"),
        ("HCCL_IF_BASE_PORT", "80"),
        ("TASK_QUEUE_ENABLE", "3"),
        (RANGES[0], "61000-70000"),
        (RANGES[0], "61000:61010"),
        (RANGES[1], "61000-61010,61005"),
    ],
)
def test_a_value_that_hccl_would_refuse(name, value):
    with pytest.raises(InputError, match=f"{name}='{value}' must be"):
        defaults({name: value})


@pytest.mark.parametrize(
    ("env", "folder"),
    [
        ({}, "/home/ada/ascend/log"),
        ({"ASCEND_WORK_PATH": "/scratch"}, "/scratch/log"),
        ({"ASCEND_WORK_PATH": "/scratch", "ASCEND_PROCESS_LOG_PATH": "/logs"}, "/logs"),
    ],
)
def test_where_cann_writes_a_process_log(monkeypatch, env, folder):
    monkeypatch.setenv("HOME", "/home/ada")
    assert log_pattern(env, 42) == f"{folder}/*/plog/plog-42_*.log"


def test_interface_of():
    assert interface_of("127.0.0.1") in ("lo", "lo0")
    assert interface_of("203.0.113.7") is None
    assert "HCCL_SOCKET_IFNAME" not in defaults(interface=None)
