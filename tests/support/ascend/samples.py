"""Small made-up inputs in Huawei's formats."""

from typing import Any

RULE = "+=============+========+=============+\n"


def smi_info(*healths: str, first_npu: int = 0) -> str:
    """`npu-smi info` for one 910B3 per health."""
    text = (
        "| npu-smi 25.2.0    Version: 25.2.0 |\n"
        "| NPU Name | Health | Power(W) Temp(C) Hugepages-Usage(page)|\n"
        "| Chip | Bus-Id | AICore(%) Memory-Usage(MB) HBM-Usage(MB) |\n" + RULE
    )
    for npu, health in enumerate(healths, start=first_npu):
        text += f"| {npu}   910B3 | {health} | 9{npu}.5  41  0 / 0 |\n"
        text += f"| 0 | 0000:0{npu}:00.0 | 57  0 / 0  16384/ 65536 |\n" + RULE
    return text


def table(*ranks_by_server: list[int]) -> dict[str, Any]:
    """A version 1.0 table. Server n is 10.0.0.n, and its device d has the address 10.1.n.d."""
    servers = [
        {
            "server_id": f"10.0.0.{n}",
            "device": [
                {"device_id": str(d), "device_ip": f"10.1.{n}.{d}", "rank_id": str(rank)}
                for d, rank in enumerate(ranks)
            ],
        }
        for n, ranks in enumerate(ranks_by_server)
    ]
    return {"status": "completed", "version": "1.0", "server_count": str(len(servers)), "server_list": servers}


def super_pod_table() -> dict[str, Any]:
    """Servers 0 and 1 in pod "a" and server 2 in pod "b", with two devices each."""
    document = table([0, 1], [2, 3], [4, 5]) | {"version": "1.2"}
    for n, server in enumerate(document["server_list"]):
        server["host_ip"] = f"172.16.0.{n}"
        for device in server["device"]:
            device |= {"super_device_id": f"10{device['rank_id']}", "device_port": "16667"}
    document["super_pod_list"] = [
        {"super_pod_id": pod, "server_list": [{"server_id": f"10.0.0.{n}"} for n in members]}
        for pod, members in (("a", [0, 1]), ("b", [2]))
    ]
    return document
