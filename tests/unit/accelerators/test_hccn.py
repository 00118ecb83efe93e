import pytest

from raynpu.accelerators.npu import hccn
from raynpu.accelerators.npu.hccn import HccnDevice
from raynpu.errors import InputError


def test_real_file(shared_data):
    devices = hccn.read(shared_data / "configs/hccn/hccn_8npu.conf")
    hosts = [45, 226, 83, 190, 208, 247, 118, 223]
    assert devices == [HccnDevice(n, f"127.0.0.{host}", "255.255.0.0", "127.0.0.1") for n, host in enumerate(hosts)]
    assert hccn.defects(devices) == []


def test_comments_spaces_and_order():
    text = "# address_1=10.0.0.9\r\n address_10 = 10.0.0.10 \r\naddress_2='10.0.0.2'  # new\r\ntls_enable_3=0"
    assert hccn.parse(text) == [HccnDevice(2, "10.0.0.2"), HccnDevice(10, "10.0.0.10")]


@pytest.mark.parametrize(
    ("text", "defect"),
    [
        ("netmask_3=255.255.255.0", "address_3 is missing"),
        ("address_0=10.0.0.256", "address_0 is '10.0.0.256', not an IP address"),
        ("address_0=10.0.0.1\nnetmask_0=255.0.255.0", "netmask_0 is '255.0.255.0', not a netmask"),
        ("address_0=10.0.0.1\naddress_1=10.0.0.1", "duplicate address 10.0.0.1: 2 devices have it"),
    ],
)
def test_defects(text, defect):
    assert hccn.defects(hccn.parse(text)) == [defect]


@pytest.mark.parametrize("line", ["address_0=10.0.0.2", "address_1 10.0.0.2"])
def test_a_contradictory_or_malformed_line_is_refused(line):
    with pytest.raises(InputError, match=r"line 2.*10\.0\.0\.2"):
        hccn.parse(f"address_0=10.0.0.1\n{line}")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"hccn\.conf: cannot read"):
        hccn.read(tmp_path / "hccn.conf")
