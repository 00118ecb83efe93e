"""What raynpu uses of torch beyond its public interface. Each test fails when torch changes one such thing."""

import ast
from collections import namedtuple
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import checkpoint

from raynpu.distributed import torch_private
from tests.support.runs import ROOT

CPU = torch.device("cpu")


@pytest.fixture
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def private_uses(tree, members):
    """Yields the private paths below `torch`, and the uses of `members` on anything but the file's own objects."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
        elif isinstance(node, ast.Attribute) and node.attr.startswith("_"):
            paths = [ast.unparse(node)]
        else:
            continue
        for path in paths:
            root, *parts = path.split(".")
            private = {part for part in parts if part.startswith("_") and not part.endswith("__")}
            if private if root in ("torch", "dist", "nn", "functional") else root != "self" and private & members:
                yield path


def test_no_other_file_uses_what_is_private():
    members = {*dir(nn.Linear(1, 1)), *dir(torch.Tensor), *dir(torch.UntypedStorage), *dir(dist.ProcessGroup)}
    members |= set(dir(nn.parallel.DistributedDataParallel))
    sources = {file.relative_to(ROOT).as_posix(): file.read_text() for file in (ROOT / "raynpu").rglob("*.py")}
    uses = {
        name: found
        for name, source in sources.items()
        if "torch" in source and (found := list(private_uses(ast.parse(source), members)))
    }
    assert uses.pop("raynpu/distributed/torch_private.py")
    assert uses == {}


def test_a_group_counts_each_collective(group):
    before = torch_private.sequence_number(group)
    dist.all_reduce(torch.ones(1))
    dist.broadcast(torch.ones(1), 0)
    assert torch_private.sequence_number(group) == before + 2


def test_a_backend_that_does_not_count_gives_zero():
    assert torch_private.sequence_number(dist.ProcessGroup(dist.HashStore(), 0, 1)) == 0


@pytest.mark.parametrize("is_removed", [False, True])
def test_ddp_reduces_nothing_once_its_hooks_are_removed(group, is_removed):
    ddp = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    loss = ddp(torch.ones(2)).sum()
    if is_removed:
        torch_private.remove_ddp_hooks(ddp)
    before = torch_private.sequence_number(group)
    loss.backward()
    assert (torch_private.sequence_number(group) == before) == is_removed


def test_fsdp_follows_the_allocation_of_meta_tensors_and_other_values_stay(group):
    from torch.distributed.fsdp import fully_shard

    model = nn.Linear(2, 2, device="meta")
    model.register_buffer("table", torch.arange(3.0))
    fully_shard(model, mesh=DeviceMesh.from_group(group, "cpu"))
    torch_private.allocate_meta_tensors(model, CPU)
    model.bias.detach().to_local().fill_(5)
    assert model(torch.ones(1, 2)).tolist() == [[5, 5]] and model.table.tolist() == [0, 1, 2]


def test_parallelize_module_calls_a_style_of_ours(group):
    from torch.distributed.tensor.parallel import parallelize_module

    model = nn.Sequential(nn.Linear(2, 2))
    mesh = DeviceMesh.from_group(group, "cpu")
    parallelize_module(model, mesh, {"0": torch_private.parallel_style(apply := Mock())})
    apply.assert_called_once_with(model[0], mesh)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_each_kind_of_module_hook_is_listed(kind):
    module = nn.Identity()
    with getattr(module, f"register_{kind}_hook")(print):
        listed = torch_private.forward_hooks(module), torch_private.backward_hooks(module)
        assert listed == (([print], []) if kind.startswith("forward") else ([], [print]))
    assert torch_private.forward_hooks(module) == torch_private.backward_hooks(module) == []


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_each_kind_of_gradient_hook_is_seen(register):
    parameter = nn.Parameter(torch.ones(1))
    assert not torch_private.has_gradient_hooks(parameter)
    with getattr(parameter, register)(print):
        assert torch_private.has_gradient_hooks(parameter)
    assert not torch_private.has_gradient_hooks(parameter)


def test_a_write_in_place_changes_the_version_and_a_read_does_not():
    parameter = nn.Parameter(torch.ones(2))
    before = torch_private.tensor_version(parameter)
    parameter.sum().backward()
    assert torch_private.tensor_version(parameter) == before
    parameter.detach()[0] = 2
    assert torch_private.tensor_version(parameter) != before


def test_tensors_are_found_and_mapped_in_nested_containers():
    pair = namedtuple("Pair", "tensor text")
    tree = {"pairs": [pair(torch.tensor(1), "a")], "rest": (torch.tensor(2), 3)}
    assert torch_private.tree_leaves(tree) == [1, "a", 2, 3]
    mapped = torch_private.map_tensors(torch.neg, tree)
    assert mapped == {"pairs": [(-1, "a")], "rest": (-2, 3)} and type(mapped["pairs"][0]) is pair


@pytest.mark.parametrize(
    ("operate", "expected"),
    [
        (lambda tensors, others: torch_private.foreach_zero_(tensors), 0),
        (lambda tensors, others: torch_private.foreach_mul_(tensors, 3), 6),
        (lambda tensors, others: torch_private.foreach_add_(tensors, others, alpha=-0.5), -3),
        (lambda tensors, others: torch_private.foreach_lerp_(tensors, others, 0.25), 4),
    ],
    ids=["zero", "mul", "add", "lerp"],
)
def test_the_foreach_operators_write_in_place(operate, expected):
    tensors = [torch.full((size,), 2.0) for size in (1, 2)]
    operate(tensors, [torch.full((size,), 10.0) for size in (1, 2)])
    assert torch.cat(tensors).tolist() == [expected] * 3


def test_the_softmax_gradient_is_autograds():
    scores = torch.randn(2, 3, 5, requires_grad=True)
    upstream = torch.randn(2, 3, 5)
    probabilities = scores.softmax(-1)
    probabilities.backward(upstream)
    torch.testing.assert_close(torch_private.softmax_backward(upstream, probabilities.detach()), scores.grad)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This build of torch has no oneDNN.")
@pytest.mark.parametrize("bias", [None, torch.arange(4.0)], ids=["no bias", "bias"])
def test_onednn_computes_a_linear_layer(bias):
    values = torch.randn(3, 5)
    weight = torch.randn(4, 5)
    expected = nn.functional.linear(values, weight, bias)
    torch.testing.assert_close(torch_private.onednn_linear(values, weight, bias), expected)


def test_a_view_of_a_view_has_the_first_tensor_as_its_base():
    whole = torch.zeros(2, 3)
    assert torch_private.view_base(whole.t()[1]) is whole and torch_private.view_base(whole) is whole


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_without_recomputing_a_checkpointed_function_runs_once(use_reentrant):
    def calls():
        made = []
        values = torch.ones(2, requires_grad=True)
        checkpoint(lambda x: made.append(x) or x.exp(), values, use_reentrant=use_reentrant).sum().backward()
        assert torch.equal(values.grad, values.exp())
        return len(made)

    with torch_private.without_recomputing():
        assert calls() == 1
    assert calls() == 2
