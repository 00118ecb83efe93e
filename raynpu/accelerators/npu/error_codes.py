"""Explanations of the most common HCCL and CANN error codes.

The meanings follow HCCL's message catalogue and the error table in torch_npu's headers.
"""

import re

_PORT_TAKEN = (
    "a host port that HCCL needs is taken. End any leftover job on the node, "
    "or move HCCL_IF_BASE_PORT (HCCL_HOST_SOCKET_PORT_RANGE where that is set)."
)
_BAD_TABLE = (
    "HCCL refused the rank table. Check it with `raynpu inspect`, write a new one with `raynpu rank-table`, "
    "or train without one."
)
_NO_MEMORY = "memory ran out, usually the NPU's. Lower train.micro_batch_size; look for other jobs in `npu-smi info`."
_LINK_DOWN = "a chip's network port is down or has no address. Check it with `hccn_tool -i ID -link -g`."
_FIND_OPERATOR = "Run again with ASCEND_LAUNCH_BLOCKING=1 to see which operator it is"

_EXPLANATIONS = {
    "EI0001": "an HCCL environment variable has an invalid value. Correct or unset the one that the message names.",
    "EI0002": "a collective timed out waiting for another rank, which died, is stuck or is far behind. "
    "Find the earliest error on any rank; raise HCCL_EXEC_TIMEOUT only if that rank was just slow.",
    "EI0004": _BAD_TABLE,
    "EI0005": "the ranks called one collective with different arguments. Make sizes, types and order the same on all.",
    "EI0006": "the ranks could not connect in time: one started late or died, or the chips cannot reach each other. "
    "Run `raynpu selftest`; raise HCCL_CONNECT_TIMEOUT if a rank was just late.",
    "EI0008": "the nodes have different HCCL versions. Install the same CANN on all; `raynpu doctor` compares them.",
    "EI0009": _LINK_DOWN,
    "EI0011": _NO_MEMORY,
    "EI0013": "a transfer between two chips failed. See whether the peer's process ended first, then check the link.",
    "EI0014": _BAD_TABLE,
    "EI0015": "not every rank reached rank 0 when the group was formed. "
    "Check that all started, and that HCCL_SOCKET_IFNAME names a network that every node is on.",
    "EI0019": _PORT_TAKEN,
    "EI0020": "a chip's own port is taken by another process on it. End that one, or move HCCL_NPU_SOCKET_PORT_RANGE.",
    "EJ0001": "HCCL's service on the chip did not start, usually because an earlier job is still there. "
    "End the processes that `npu-smi info` lists, wait 10 s and try again.",
    "EJ0002": _LINK_DOWN,
    "EJ0003": _PORT_TAKEN,
    "EL0004": _NO_MEMORY,
    "EZ1001": "an operator refused its arguments, often a type or shape that this chip lacks. "
    "The text after the code says which; if it is a type, try another engine.precision.",
    "EZ9999": f"an operator failed inside CANN; the cause follows the code. {_FIND_OPERATOR}, "
    "and check that CANN's operator package is the one for this chip.",
    "107001": "the device id does not exist. Check ASCEND_RT_VISIBLE_DEVICES with `raynpu doctor`.",
    "107002": "a thread used the NPU without choosing a device. Call torch.npu.set_device in that thread first.",
    "207001": _NO_MEMORY,
    "507014": f"an operator on an AI Core timed out. {_FIND_OPERATOR}, and check the chip with `npu-smi info`.",
    "507015": f"an operator crashed on an AI Core. {_FIND_OPERATOR}; if it is always one chip, suspect the chip.",
    "507033": "the device did not start. Run `raynpu doctor`, and read the logs under ~/ascend/log.",
    "507035": f"an operator crashed on a vector core. {_FIND_OPERATOR}, and check labels and token ids for range.",
}

# A bare number may be a process id or a size, so it counts only after a word that announces a code. That word may end
# a name, as in `ErrCode` or `error_code`, but not the name of an exception, which any message may follow.
_ANNOUNCEMENT = (
    r"(?:(?<![A-Za-z])(?i:(?:err|error|ret)?code|(?:acl|rt)?error|result|ret)|(?<=[a-z])(?:Code|Result|Ret))"
)
_CODE = re.compile(rf"(?<![\w/])(E[A-Z]\d{{4}})(?![\w/]|\.\w)|{_ANNOUNCEMENT}(?: is|[\s:=(\[]){{0,4}}(\d{{6}})\b")


def codes_in(text: str) -> list[str]:
    """Returns the distinct HCCL and CANN error codes in the text, in order of first appearance."""
    return list(dict.fromkeys(named or number for named, number in _CODE.findall(text)))


def explain(text: str) -> list[str]:
    """Returns one line of explanation for each known error code in the text."""
    return [f"{code}: {_EXPLANATIONS[code]}" for code in codes_in(text) if code in _EXPLANATIONS]
