"""Makes an aclnn operator of a function, whose parameters are those of the operator's C header, in their order.

A parameter without an annotation is a tensor, a scalar or a list. What the function returns is written to those
annotated `Out`. An operator named `Foreach...` runs once for each tensor of its lists.
"""

import inspect
from typing import NewType

import torch

from emulated_chip import faults
from emulated_chip.memory import DTYPES

Out = NewType("Out", torch.Tensor)
# A tensor that the function changes itself.
Changed = NewType("Changed", torch.Tensor)
Int32 = NewType("Int32", int)
Int8 = NewType("Int8", int)
Float32 = NewType("Float32", float)
DType = NewType("DType", torch.dtype)

OPERATORS = {}


class Operator:
    def __init__(self, name, function):
        self._function = function
        self._is_foreach = name.startswith("Foreach")
        self.parameters = list(inspect.signature(function).parameters.values())
        self._outs, self._dtypes = self._places_of(Out), self._places_of(DType)
        # Such an operator has no output, and writes to its first argument.
        self._is_in_place = name.startswith("Inplace") and bool(self._outs)
        if self._is_in_place:
            del self.parameters[self._outs[0]]
            self.parameters[0] = self.parameters[0].replace(annotation=Changed)

    def __call__(self, *arguments):
        if not self._is_foreach:
            self._run(list(arguments))
            return
        for index in range(len(arguments[0])):
            # A list of numbers may come as a tensor.
            self._run([each[index] if isinstance(each, list) or torch.is_tensor(each) else each for each in arguments])

    def _run(self, arguments):
        if self._is_in_place:
            arguments.insert(self._outs[0], arguments[0])
        for place in self._dtypes:
            arguments[place] = DTYPES[arguments[place]]
        results = self._function(*arguments)
        if self._outs:
            for place, result in zip(self._outs, results if len(self._outs) > 1 else [results], strict=True):
                write(arguments[place], result)

    def _places_of(self, annotation):
        return [place for place, parameter in enumerate(self.parameters) if parameter.annotation is annotation]


def write(out, result):
    if out is None or result is None:
        return
    if isinstance(out, list):
        for each, part in zip(out, result, strict=True):
            write(each, part)
        return
    if out.shape != result.shape:
        if out.squeeze().shape != result.squeeze().shape:
            raise ValueError(f"The output is {list(out.shape)}, and the result {list(result.shape)}.")
        result = result.view(out.shape)
    out.copy_(result)


def operator(*names):
    def register(function):
        OPERATORS.update({name: Operator(name, function) for name in names})
        return function

    return register


def family(make, functions):
    """Registers `make(function)` for each torch function, under the names that a text gives."""
    for names, function in functions.items():
        operator(*names.split())(make(function))


def wide(values):
    """The chip computes half precision in fp32, and rounds once."""
    is_half = values is not None and values.dtype in (torch.float16, torch.bfloat16)
    return values.float() if is_half else values


def product(left, right):
    if left.dtype != right.dtype:
        raise TypeError(f"The factors are {left.dtype} and {right.dtype}.")
    return faults.spoil_product(wide(left) @ wide(right))
