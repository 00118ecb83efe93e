import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raynpu.accelerators.npu import rank_table, text_file
from raynpu.accelerators.npu.hccn import HccnDevice
from raynpu.accelerators.npu.rank_table import Device, NodeFacts, SuperPod
from raynpu.errors import InputError
from tests.support.ascend.samples import super_pod_table, table

seeded = settings(derandomize=True, deadline=None, database=None)


@pytest.fixture
def real(shared_data):
    return lambda name: shared_data / "configs/rank_table" / f"{name}.json"


def parsed(document):
    return rank_table.parse(json.dumps(document))


def rows(found):
    return [(d.rank_id, server.server_id, d.device_id, d.device_ip) for server in found.servers for d in server.devices]


def changed(document, path, value):
    """The document with the value at a dotted path replaced, or deleted for None."""
    *parents, last = (int(part) if part.isdigit() else part for part in path.split("."))
    node = document
    for part in parents:
        node = node[part]
    if value is None:
        del node[last]
    else:
        node[last] = value
    return document


@pytest.mark.parametrize(
    ("name", "version", "servers"),
    [
        ("v1.0_1server_8dev", "1.0", ["127.0.0.1"]),
        ("v1.0_2servers_16dev", "1.0", ["10.155.111.140", "10.155.111.141"]),
        ("legacy_group_list_1server_8dev", "group_list", ["10.155.111.140"]),
    ],
)
def test_real_tables_of_eight_chip_servers(real, name, version, servers):
    found = rank_table.load(real(name))
    assert found.version == version
    assert rows(found) == [
        (n, servers[n // 8], n % 8, f"192.{n % 4 + 1}.27.{n // 4 + 6}") for n in range(8 * len(servers))
    ]


def test_real_table_with_ports_is_written_back_whole(real):
    path = real("v1.0_1server_4dev_device_port")
    found = rank_table.load(path)
    assert found.servers[0].devices[3] == Device(3, 3, "10.10.0.33", {"device_port": "18667"})
    assert json.loads(found.to_json()) == json.loads(path.read_text())


def test_real_super_pod_example_is_read_and_its_defects_named(real):
    path = real("v1.2_superpod_1server_2dev_masked")
    found = rank_table.parse(path.read_text())
    assert found.super_pods == (SuperPod("0", ("xx-xx-xx-xx",)),)
    assert found.servers[0].devices[1] == Device(7, 7, "xx.xx.xx.xx", {"super_device_id": "38600711"})
    assert found.defects() == [
        "gap in the ranks: rank_id 1 to 6 are missing",
        "host_ip 'xx.xx.xx.xx' of server 'xx-xx-xx-xx' is not an IP address",
        "device_ip 'xx.xx.xx.xx' of device 0 of server 'xx-xx-xx-xx' is not an IP address",
        "device_ip 'xx.xx.xx.xx' of device 7 of server 'xx-xx-xx-xx' is not an IP address",
    ]
    with pytest.raises(InputError, match=r"(?s)masked\.json.*gap in the ranks"):
        rank_table.load(path)


@pytest.mark.parametrize(
    ("path", "value", "defect"),
    [
        ("status", "initializing", "status is 'initializing'"),
        ("version", "3.0", "version is '3.0'"),
        ("version", "1.0", "super_pod_list needs version '1.2'"),
        ("server_count", "4", "server_count is '4', but the table lists 3"),
        ("server_list", [], "lists no servers"),
        ("server_list.1.server_id", "10.0.0.0", "duplicate server_id '10.0.0.0'"),
        ("server_list.1.server_id", "n" * 65, "1 to 64 characters"),
        ("server_list.2.device", [], "server '10.0.0.2' lists no devices"),
        ("server_list.1.device.0.rank_id", "1", "duplicate rank_id 1"),
        ("server_list.2.device.1.rank_id", "6", "rank_id 5 is missing"),
        ("server_list.2.device.1.rank_id", "-1", "rank_id of a device of server '10.0.0.2' is '-1'"),
        ("server_list.0.device.1.device_id", None, "device_id of a device of server '10.0.0.0' is missing"),
        ("server_list.0.device.1.device_id", "0", "duplicate device_id 0 on server '10.0.0.0'"),
        ("server_list.1.device.1.device_ip", None, "device_ip is missing for device 1 of server '10.0.0.1'"),
        ("server_list.1.device.1.device_ip", "", "device_ip is missing"),
        ("server_list.1.device.1.device_ip", "10.1.300.1", "'10.1.300.1' of device 1"),
        ("server_list.1.device.1.device_ip", "10.1.0.0", "duplicate device_ip 10.1.0.0"),
        ("server_list.1.device.1.device_port", "70000", "device_port '70000'"),
        ("server_list.1.device.1.super_device_id", None, "super_device_id is missing"),
        ("super_pod_list.1", None, "server '10.0.0.2' is in 0 super pods"),
        ("super_pod_list.1.super_pod_id", "a", "duplicate super_pod_id 'a'"),
        ("super_pod_list.1.server_list.0.server_id", "ghost", "'ghost', which is not in server_list"),
        ("server_list.0.device", "0,1", "device must be a list of objects"),
    ],
)
def test_each_defect_is_refused_by_name(tmp_path, path, value, defect):
    file = tmp_path / "hccl.json"
    file.write_text(json.dumps(changed(super_pod_table(), path, value)))
    with pytest.raises(InputError) as error:
        rank_table.load(file)
    assert str(error.value).startswith(str(file))
    assert defect in str(error.value)


def test_interleaved_servers():
    assert parsed(table([0, 3], [1, 2])).defects() == [
        "the ranks of server '10.0.0.0' are interleaved with another server's; they must be consecutive"
    ]


def test_one_host_needs_no_device_ip():
    assert parsed(changed(table([0, 1]), "server_list.0.device.0.device_ip", None)).defects() == []


def test_bare_numbers_are_written_back_in_quotes():
    document = changed(table([0, 1]), "server_list.0.device.1.rank_id", 1) | {"version": 1.0, "server_count": 1}
    assert json.loads(parsed(document).validated().to_json()) == table([0, 1])


def test_group_list_without_ranks_numbers_its_devices_and_checks_its_counts():
    instances = [{"server_id": "host", "devices": [{"device_id": str(d)} for d in ids]} for ids in ([4, 5], [6])]
    group = {"instance_count": "2", "device_count": "2", "instance_list": instances}
    found = parsed({"status": "completed", "group_count": "1", "group_list": [group]})
    assert rows(found) == [(0, "host", 4, None), (1, "host", 5, None), (2, "host", 6, None)]
    assert found.defects() == ["device_count is '2', but the table lists 3"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("[1]", "not a rank table"),
        ('{"server_list": [] // none\n}', "line 1.*no comments"),
        ('{"server_list": [], "server_list": []}', "duplicate key 'server_list'"),
        ('{"server_list": ' + "[" * 20 + "]" * 20 + "}", "nested deeper"),
        ('{"server_list": ' + "[" * 100_000, "nested deeper"),
    ],
    ids=["empty", "list", "comment", "duplicate key", "deep", "very deep"],
)
def test_bad_json(text, message):
    with pytest.raises(InputError, match=message):
        rank_table.parse(text).validated()


def test_json_cut_anywhere_is_called_truncated():
    text = json.dumps(table([0]), indent=1)
    for length in range(1, len(text)):
        with pytest.raises(InputError, match="truncated JSON"):
            rank_table.parse(text[:length])


def test_size_limit(tmp_path):
    file = tmp_path / "hccl.json"
    file.write_text(json.dumps(table([0])) + " " * text_file.MAX_BYTES)
    with pytest.raises(InputError, match="larger than the limit of 16 MiB"):
        rank_table.load(file)


def node(n, logical_ids):
    """A container that holds physical chips 4 to 7."""
    devices = [HccnDevice(chip, f"10.1.{n}.{chip}") for chip in range(8)]
    return NodeFacts(f"10.0.0.{n}", logical_ids, {0: 4, 1: 5, 2: 6, 3: 7}, devices)


def test_build_maps_logical_ids_to_physical():
    built = rank_table.build([node(1, [3, 0]), node(0, [1])])
    assert rows(built) == [
        (0, "10.0.0.1", 4, "10.1.1.4"),
        (1, "10.0.0.1", 7, "10.1.1.7"),
        (2, "10.0.0.0", 5, "10.1.0.5"),
    ]
    assert rank_table.parse(built.to_json()) == built


def test_build_needs_hccn_only_across_hosts():
    bare = NodeFacts("10.0.0.9", [0], {0: 2})
    assert rows(rank_table.build([bare])) == [(0, "10.0.0.9", 2, None)]
    with pytest.raises(InputError, match=r"device_ip is missing for device 2 of server '10\.0\.0\.9'"):
        rank_table.build([node(0, [0]), bare])


def test_build_refuses_an_unknown_logical_id():
    with pytest.raises(InputError, match=r"10\.0\.0\.0 has no NPU with logical id 4"):
        rank_table.build([node(0, [4])])


@seeded
@given(st.permutations(range(3)), st.lists(st.lists(st.integers(0, 1), unique=True, min_size=1), min_size=1))
def test_align_puts_every_rank_where_it_runs(order, devices):
    places = [(n, d) for n, ids in zip(order, devices, strict=False) for d in ids]
    aligned = rank_table.align(parsed(table([0, 1], [2, 3], [4, 5])), [(f"10.0.0.{n}", "", d) for n, d in places])
    written = rank_table.parse(aligned.to_json()).validated()
    assert rows(written) == [(rank, f"10.0.0.{n}", d, f"10.1.{n}.{d}") for rank, (n, d) in enumerate(places)]


def test_align_keeps_super_pod_fields_and_finds_servers_by_host_ip():
    aligned = rank_table.align(parsed(super_pod_table()), [("172.16.0.2", "c", 1), ("172.16.0.0", "a", 0)])
    written = rank_table.parse(aligned.to_json())
    assert written.version == "1.2"
    assert written.super_pods == (SuperPod("b", ("10.0.0.2",)), SuperPod("a", ("10.0.0.0",)))
    assert written.servers[0].extra == {"host_ip": "172.16.0.2"}
    assert written.servers[0].devices == (Device(1, 0, "10.1.2.1", {"super_device_id": "105", "device_port": "16667"}),)


@pytest.mark.parametrize("server_id", ["Node7", "node7.example.org", "127.0.0.1"])
def test_align_finds_a_server_by_name(server_id):
    source = parsed(changed(table([0, 1]), "server_list.0.server_id", server_id))
    assert rows(rank_table.align(source, [("10.9.9.9", "node7.example.org", 1)])) == [(0, server_id, 1, "10.1.0.1")]


def test_align_converts_group_list(real):
    aligned = rank_table.align(rank_table.load(real("legacy_group_list_1server_8dev")), [("10.155.111.140", "n", 5)])
    assert (aligned.version, rows(aligned)) == ("1.0", [(0, "10.155.111.140", 5, "192.2.27.7")])


@pytest.mark.parametrize(
    ("places", "message"),
    [
        ([(0, 0), (9, 1)], r"Rank 1 runs on node 10.0.0.9 \(host9\), physical device 1.*no such server"),
        ([(0, 0), (1, 7)], r"Rank 1 runs on node 10.0.0.1 \(host1\), physical device 7.*only devices \[0, 1\]"),
        ([(0, 0), (0, 0)], "duplicate device_id 0"),
        ([(0, 0), (1, 0), (0, 1)], "interleaved"),
        ([(0, 0), (2, 0), (1, 0)], "super pod 'a' are not adjacent"),
    ],
)
def test_align_refusals(places, message):
    with pytest.raises(InputError, match=message):
        rank_table.align(parsed(super_pod_table()), [(f"10.0.0.{n}", f"host{n}", d) for n, d in places])
