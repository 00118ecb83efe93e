"""Prints the C entry points of the operators, from their Python signatures. `build.py` compiles them."""

from emulated_chip.memory import DTYPES
from emulated_chip.operators import OPERATORS
from emulated_chip.operators.registry import DType, Float32, Int8, Int32
from emulated_chip.operators.types import types_of

# For each annotation: its C type, the type that it is passed on as, and its letter in `cann/operators.cpp`.
_PLAIN = {
    int: ("int64_t", "int64_t", "i"),
    Int32: ("int32_t", "int64_t", "i"),
    DType: ("int32_t", "int64_t", "i"),
    Int8: ("int8_t", "int64_t", "i"),
    bool: ("bool", "int64_t", "b"),
    float: ("double", "double", "f"),
    Float32: ("float", "double", "f"),
    str: ("const char*", "const char*", "s"),
}
_DESCRIBED = "void*", "void*", "p"


def entry_points(name, operator):
    declared = []
    passed = []
    signature = []
    for number, parameter in enumerate(operator.parameters):
        c_type, passed_as, letter = _PLAIN.get(parameter.annotation, _DESCRIBED)
        declared.append(f"{c_type} a{number}")
        passed.append(f"({passed_as})a{number}")
        signature.append(letter + parameter.name)
    types = sum(1 << number for number, dtype in DTYPES.items() if dtype in types_of(name))
    return f"""
int aclnn{name}GetWorkspaceSize({", ".join(declared)}, uint64_t* size, void** executor) {{
  return emulator_prepare("{name}", "{" ".join(signature)}", {types}, size, executor, {", ".join(passed)});
}}
int aclnn{name}(void*, uint64_t, void* executor, void* stream) {{ return emulator_execute(executor, stream); }}"""


if __name__ == "__main__":
    print(*(entry_points(name, operator) for name, operator in OPERATORS.items()))
