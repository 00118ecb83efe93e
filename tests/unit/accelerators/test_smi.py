import time

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raynpu.accelerators.npu import smi
from raynpu.accelerators.npu.smi import Chip, SmiError
from tests.support.ascend.samples import smi_info

# What a container sees when it is given the node's NPUs 4 and 5.
CONTAINER_INFO = smi_info("OK", "OK", first_npu=4)
CONTAINER_MAPPING = """\
\tNPU ID   Chip ID   Chip Logic ID   Chip Name
\t4        0         0               Ascend 910B3
\t4        1         -               Mcu
\t5        0         1               Ascend 910B3
\t5        1         -               Mcu
"""


@pytest.fixture
def saved(shared_data):
    return lambda name: (shared_data / "configs/npu-smi" / f"{name}.txt").read_text()


def test_910a_reports_hbm_and_not_its_ddr(saved):
    chips = smi.parse_info(saved("910A_8npu_22.0.3.1"))
    assert [chip.power_w for chip in chips] == [67.2, 63.3, 64.8, 191.7, 66.4, 62.7, 64.5, 191.4]
    assert chips[3] == Chip(3, 0, "910A", None, 3, "OK", "0000:3E:00.0", 191.7, 42, 0, 0, 32768)


def test_910b_leaves_out_the_process_table(saved):
    chips = smi.parse_info(saved("910B4_8npu_24.1.rc3"))
    assert [chip.memory_used_mb for chip in chips] == [22283, 22267, 2818, 2819, 2829, 2829, 30759, 30760]
    assert chips[6] == Chip(6, 0, "910B4", None, 6, "OK", "0000:82:00.0", 263.2, 46, 0.82, 30759, 32768)


def test_910c_has_two_chips_an_npu(saved):
    chips = smi.parse_info(saved("910C_16chip_24.1.rc3.3"))
    assert [(chip.npu_id, chip.chip_id, chip.physical_id) for chip in chips] == [(n // 2, n % 2, n) for n in range(16)]
    assert chips[8].power_w == 179.8
    assert chips[9] == Chip(4, 1, "Ascend910", None, 9, "OK", "0000:8F:00.0", None, 37, 0, 52358, 65536)


def test_310p_has_no_hbm_or_power(saved):
    chips = smi.parse_info(saved("310P3_8chip_24.1.0.1"))
    assert [chip.logical_id for chip in chips] == list(range(8))
    assert chips[5] == Chip(2048, 1, "310P3", 5, None, "OK", "0000:08:00.0", None, 49, 0, 1529, 43693)


def test_910a_mapping(saved):
    chips = smi.parse_mapping(saved("910A_8npu_22.0.3.1_info-m"))
    assert chips == [Chip(n, 0, "Ascend 910A", n, n) for n in range(8)]


def test_950_has_no_chip_column():
    text = (
        "| NPU ID | Name | Health | Power(W) Temp(C) Hugepages-Usage(page) |\n"
        "| | | Bus-Id | NPU Util(%) Memory-Usage(MB) HBM-Usage(MB) |\n"
        "| 2 | Ascend950PR | OK | 300.5 60 0 / 0 |\n"
        "| | | NA | 25 0 / 0 7000 / 131072 |\n"
    )
    (chip,) = smi.parse_info(text)
    assert (chip.npu_id, chip.name, chip.utilization, chip.memory_used_mb) == (2, "Ascend950PR", 0.25, 7000)


def test_unhealthy_chips_and_empty_cells():
    text = smi_info("OK", "Warning", "Alarm", "Critical")
    text += "| 4 910B3 | UNKNOWN | NA - NA / NA |\n| 0 | NA | NA 0 / 0 NA / NA |\n"
    chips = smi.parse_info(text)
    assert [chip.healthy for chip in chips] == [True, False, False, False, False]
    assert chips[4] == Chip(4, 0, "910B3", physical_id=4, health="UNKNOWN")


def test_pasted_from_a_terminal():
    text = smi_info("OK", "OK")
    pasted = f"\ufeff[root@node ~]# npu-smi info | tee out\n{text}[root@node ~]# ".replace("\n", "\r\n\r\n  ")
    assert smi.parse_info(pasted) == smi.parse_info(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dcmi module initialize failed", "no table of chips.*dcmi module"),
        (smi_info("OK", "OK").rpartition("| 0 |")[0], "cut short"),
        (smi_info("OK").replace("57 ", ""), "line 5"),
        (smi_info("OK").replace("90.5", "90,5"), "90,5"),
        (smi_info("OK") * 2, "second table"),
    ],
)
def test_unreadable_output_is_refused(text, message):
    with pytest.raises(SmiError, match=message):
        smi.parse_info(text)


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, len(CONTAINER_INFO)))
def test_cut_output_never_gives_wrong_values(length):
    try:
        chips = smi.parse_info(CONTAINER_INFO[:length])
    except SmiError:
        chips = []
    assert chips == smi.parse_info(CONTAINER_INFO)[: len(chips)]


def test_logical_ids_differ_from_physical_in_a_container(fake_smi):
    fake_smi(CONTAINER_INFO, CONTAINER_MAPPING)
    assert smi.physical_ids() == {0: 4, 1: 5}


def test_physical_ids_come_from_their_own_column(fake_smi):
    header = "NPU ID  Chip ID  Chip Logic ID  Chip Phy-ID  Chip Name\n"
    fake_smi(mapping=header + "3 0 0 6 Ascend910\n3 1 1 7 Ascend910\n3 2 - - Mcu\n")
    assert smi.physical_ids() == {0: 6, 1: 7}


def test_physical_ids_come_from_the_main_table_when_the_mapping_lacks_them(fake_smi, saved):
    rows = "".join(f"{n // 2} {n % 2} {n} Ascend 910\n" for n in range(16))
    fake_smi(saved("910C_16chip_24.1.rc3.3"), "NPU ID  Chip ID  Chip Logic ID  Chip Name\n" + rows)
    assert smi.physical_ids() == {n: n for n in range(16)}


def test_physical_ids_are_not_guessed(fake_smi):
    fake_smi(CONTAINER_INFO.replace("910B3", "310P3"), CONTAINER_MAPPING.replace("910B3", "310P3"))
    with pytest.raises(SmiError, match="no physical id for NPU 4"):
        smi.physical_ids()


@pytest.mark.parametrize("mapping", [CONTAINER_MAPPING, None])
def test_telemetry_goes_by_logical_id(fake_smi, mapping):
    fake_smi(CONTAINER_INFO, mapping)
    assert smi.telemetry([1, 7]) == {
        "npu_1_utilization_percentage": 57,
        "npu_1_memory_usage_megabytes": 16384,
        "npu_1_memory_usage_percentage": 25,
        "npu_1_power_usage_watts": 95.5,
        "npu_1_temperature_celsius": 41,
    }


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "not on PATH"),
        ("echo dcmi failed >&2; exit 3", "status 3: dcmi failed"),
        (r"printf 'new \377 layout'", "no table of chips"),
    ],
)
def test_a_broken_npu_smi_raises_one_error_and_leaves_telemetry_empty(fake_smi, script, message):
    if script:
        fake_smi(script=script)
    for query in (smi.query_chips, smi.physical_ids):
        with pytest.raises(SmiError, match=message):
            query()
    assert smi.telemetry([0]) == {}


def test_a_hung_npu_smi_is_ended(fake_smi, tmp_path):
    fake_smi(script=f"echo $$ > {tmp_path}/pid; exec sleep 60")
    start = time.monotonic()
    with pytest.raises(SmiError, match="no answer in 1 s"):
        smi.query_chips(timeout_s=1)
    assert time.monotonic() - start < 20
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
