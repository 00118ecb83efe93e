import pytest

from raynpu.accelerators.npu.error_codes import explain


@pytest.mark.parametrize(
    ("text", "codes"),
    [
        ("EJ0003: [PID: 159] Failed to bind the IP port.", ["EJ0003"]),
        ("NPU function error: aclrtSetDevice, error code is 107001", ["107001"]),
        (
            "ACL stream synchronize failed, error code:507015\nEZ9999: Inner Error!\nEZ9999[PID: 7]",
            ["507015", "EZ9999"],
        ),
        ("Communication_Error_Get_Socket(EI0006): runtime result = 207001", ["EI0006", "207001"]),
        ("[PID: 507015] read 107001 bytes of PANEL0004; error code is 5070150; EI7777", []),
    ],
)
def test_each_known_code_is_explained_once(text, codes):
    assert [line.partition(":")[0] for line in explain(text)] == codes


def test_an_explanation_says_what_to_change():
    (line,) = explain("EI0006: Getting socket times out.")
    assert "HCCL_CONNECT_TIMEOUT" in line
