import json

import pytest

from raynpu.accelerators.npu.files import summarize
from raynpu.errors import InputError
from tests.support.ascend.samples import smi_info, table

TEXTS = {"rank_table": json.dumps(table([0]), indent=1), "hccn": "address_0=10.0.0.1\n", "npu-smi": smi_info("OK")}


@pytest.fixture
def summary_of(tmp_path):
    def read(content):
        file = tmp_path / "unnamed"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return summarize(file)

    return read


@pytest.mark.parametrize(
    ("name", "chips", "defects"),
    [
        ("rank_table/legacy_group_list_1server_8dev.json", 8, 0),
        ("rank_table/v1.0_1server_4dev_device_port.json", 4, 0),
        ("rank_table/v1.0_1server_8dev.json", 8, 0),
        ("rank_table/v1.0_2servers_16dev.json", 16, 0),
        ("rank_table/v1.2_superpod_1server_2dev_masked.json", 2, 4),
        ("hccn/hccn_8npu.conf", 8, 0),
        ("npu-smi/310P3_8chip_24.1.0.1.txt", 8, 0),
        ("npu-smi/910A_8npu_22.0.3.1.txt", 8, 0),
        ("npu-smi/910A_8npu_22.0.3.1_info-m.txt", 8, 0),
        ("npu-smi/910B4_8npu_24.1.rc3.txt", 8, 0),
        ("npu-smi/910C_16chip_24.1.rc3.3.txt", 16, 0),
    ],
)
def test_real_files(shared_data, name, chips, defects):
    summary = json.loads(json.dumps(summarize(shared_data / "configs" / name)))
    assert (summary["kind"], len(summary["devices"]), len(summary["defects"])) == (name.split("/")[0], chips, defects)


@pytest.mark.parametrize("kind", TEXTS)
def test_saved_on_windows(summary_of, kind):
    summary = summary_of("\ufeff" + TEXTS[kind].replace("\n", "\r\n"))
    assert summary["kind"] == kind
    assert summary == summary_of(TEXTS[kind])


@pytest.mark.parametrize("kind", TEXTS)
def test_utf16_is_refused_by_name(summary_of, kind):
    with pytest.raises(InputError, match="unnamed: not UTF-8"):
        summary_of(TEXTS[kind].encode("utf-16"))


@pytest.mark.parametrize(
    "content",
    ["", "Run npu-smi info first.", '{"vocab": {"server_list": 7}}', "ip_address_0=1", b"MMIDIDX\0\0\xff\xfe"],
)
def test_other_files_are_none(summary_of, content):
    assert summary_of(content) is None


def test_pasted_from_a_web_page(summary_of):
    mapping = "NPU ID  Chip ID  Chip Logic ID  Chip Name\n4  0  0  Ascend 910B3\n"
    assert summary_of(mapping.replace(" ", "\xa0"))["devices"][0]["physical_id"] == 4
    with pytest.raises(InputError, match="invalid JSON at line 1, column 1, near '```json"):
        summary_of(f"```json\n{TEXTS['rank_table']}\n```")


def test_a_folder_is_none_and_a_missing_file_is_named(tmp_path):
    assert summarize(tmp_path) is None
    with pytest.raises(InputError, match="absent: cannot read"):
        summarize(tmp_path / "absent")


def test_defects_are_listed_and_not_raised(summary_of):
    assert summary_of(smi_info("OK", "Alarm"))["defects"] == ["NPU 1 chip 0 reports health Alarm"]
    assert summary_of(json.dumps(table([0, 0])))["defects"] == ["duplicate rank_id 0"]
    assert "status is 'initializing', not 'completed'" in summary_of('{"status":"initializing"}')["defects"]


@pytest.mark.parametrize(("kind", "message"), [("rank_table", "truncated JSON"), ("npu-smi", "cannot read the chip")])
def test_a_truncated_file_is_refused(summary_of, kind, message):
    with pytest.raises(InputError, match=f"unnamed: {message}"):
        summary_of(TEXTS[kind][:-45])
