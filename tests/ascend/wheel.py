"""Reads names, signatures and operator schemas from torch_npu's files, without importing it."""

import ast
import inspect
import re
from functools import cache
from pathlib import Path

import torch
from ruamel.yaml import YAML

Parameter = inspect.Parameter
_OLDER, _MANUAL = "torch_npu.utils.custom_ops", "torch_npu._op_plugin_docs"


class Missing(LookupError):
    pass


class Package:
    def __init__(self, folder):
        self.folder, self._searching = Path(folder), set()

    @cache  # noqa: B019
    def schemas(self):
        """The operators that are exported as `torch_npu.NAME`. Their `self` is named `input` at run time."""
        listed = YAML(typ="safe").load(self.folder / "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml")[
            "custom"
        ]
        # Older operators are not marked as exposed, and are exported one by one.
        older = re.findall(r"^torch_npu\.(\w+) = torch\.ops\.npu\.\1$", self._path(_OLDER).read_text(), re.MULTILINE)
        # Others are exported with the rest of `torch.ops.npu`, and the wheel's manual calls them by that name.
        manual = re.findall(r"^torch_npu\.(\w+)\(", self._path(_MANUAL).read_text(), re.MULTILINE)
        named = {*older, *manual}
        exported = [entry for entry in listed if entry.get("exposed") or entry["func"].partition("(")[0] in named]
        texts = [entry["func"].replace("Tensor self", "Tensor input") for entry in exported]
        return {text.partition("(")[0]: torch._C.parse_schema(f"npu::{text}") for text in texts}

    def signature(self, dotted):
        """None for a name that exists and cannot be called, or whose parameters only compiled code knows."""
        _, *names = dotted.split(".")
        if len(names) == 1 and names[0] in self.schemas():
            return inspect.Signature(
                [
                    Parameter(
                        argument.name,
                        Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
                        default=None if argument.has_default_value() else Parameter.empty,
                    )
                    for argument in self.schemas()[names[0]].arguments
                ]
            )
        found = "torch_npu"
        for name in names:
            found = self._member(found, name)
        return self._signature_of(found)

    def _member(self, owner, name):
        """A module's dotted name, a syntax node, or the bytes of the library that defines it."""
        if isinstance(owner, bytes):
            if name.encode() + b"\0" not in owner:
                raise Missing(name)
            return owner
        if isinstance(owner, ast.ClassDef):
            return self._defined(owner.body, name, None)
        if owner.startswith("torch_npu._C"):
            return self._member((self.folder / "torch_npu/lib/libtorch_npu.so").read_bytes(), name)
        # Modules import each other in circles.
        if (owner, name) in self._searching:
            raise Missing(name)
        self._searching.add((owner, name))
        try:
            return self._defined(self._tree(owner).body, name, owner)
        except Missing:
            self._path(f"{owner}.{name}")
            return f"{owner}.{name}"
        finally:
            self._searching.remove((owner, name))

    def _defined(self, body, name, module):
        for node in reversed(body):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name:
                return node
            if isinstance(node, ast.Assign) and any(getattr(target, "id", None) == name for target in node.targets):
                return node
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                source = self._imported_from(node, module)
                if source.startswith("torch_npu") and source != module and name == (alias.asname or alias.name):
                    return self._member(source, alias.name)
                if source.startswith("torch_npu") and alias.name == "*":
                    try:
                        return self._member(source, name)
                    except Missing:
                        continue
        raise Missing(name)

    def _imported_from(self, node, module):
        if not node.level:
            return node.module
        package = module.split(".") + ["__init__"] * (self._path(module).name == "__init__.py")
        return ".".join(package[: -node.level] + ([node.module] if node.module else []))

    def _path(self, module):
        base = self.folder.joinpath(*module.split("."))
        for path in (base / "__init__.py", base.with_suffix(".py")):
            if path.is_file():
                return path
        raise Missing(module)

    @cache  # noqa: B019
    def _tree(self, module):
        return ast.parse(self._path(module).read_text())

    def _signature_of(self, node):
        is_class = isinstance(node, ast.ClassDef)
        if is_class:
            node = next((item for item in node.body if getattr(item, "name", "") in ("__init__", "__new__")), None)
        if not isinstance(node, ast.FunctionDef):
            return None
        arguments = node.args
        positional = [*arguments.posonlyargs, *arguments.args]
        defaults = [Parameter.empty] * (len(positional) - len(arguments.defaults)) + [None] * len(arguments.defaults)
        parameters = [
            *(
                Parameter(a.arg, Parameter.POSITIONAL_OR_KEYWORD, default=d)
                for a, d in zip(positional, defaults, strict=True)
            ),
            *([Parameter(arguments.vararg.arg, Parameter.VAR_POSITIONAL)] if arguments.vararg else []),
            *(Parameter(argument.arg, Parameter.KEYWORD_ONLY, default=None) for argument in arguments.kwonlyargs),
            *([Parameter(arguments.kwarg.arg, Parameter.VAR_KEYWORD)] if arguments.kwarg else []),
        ]
        return inspect.Signature(parameters[is_class:])


def uses_in(source):
    """Each torch_npu name in the source, with its call if it is called. An accelerator's `module` is `torch.npu`."""
    tree = ast.parse(source)
    calls = {id(node.func): node for node in ast.walk(tree) if isinstance(node, ast.Call)}
    inner = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and id(node) not in inner:
            name = ast.unparse(node).replace("self.module.", "torch_npu.npu.").replace("torch.npu.", "torch_npu.npu.")
            if name.startswith("torch_npu.") and name.replace(".", "").isidentifier():
                yield name, calls.get(id(node))


def faults_in(source, package):
    faults = []
    for name, call in uses_in(source):
        try:
            if (signature := package.signature(name)) and call:
                signature.bind(*call.args, **{keyword.arg: None for keyword in call.keywords})
        except (Missing, TypeError) as error:
            faults.append(f"{name}: {error!r}")
    return faults
