"""The ``hccl`` backend: HCCL's rules, with gloo as the transport. Collectives have finished when they return."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from . import _faults
from ._hccl_rules import ALL_REDUCIBLE, REDUCIBLE, check_reduction, check_splits, check_tensors
from ._native import host_alias, set_global_rank

# HCCL pairs sends with receives in the order of issue, whatever their tags.
ONLY_TAG = 0

# Torch takes a wait of zero to mean the timeout of the group.
GROUP_TIMEOUT = timedelta(0)


def _on_host(tensors):
    return [host_alias(tensor.detach()) for tensor in tensors]


class _Transfer(c10d.Work):
    """A send or receive in flight. These cannot block, or two ranks that both send first would deadlock."""

    def __init__(self, gloo_work, on_arrival=lambda: None):
        super().__init__()
        self._gloo_work = gloo_work
        self._on_arrival = on_arrival

    def wait(self, timeout=GROUP_TIMEOUT):
        if self._gloo_work is not None:
            self._gloo_work.wait(timeout)
            self._gloo_work = None
            self._on_arrival()
        return True

    def is_completed(self):
        return self._gloo_work is None


class _Collectives:
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = c10d.ProcessGroupGloo(store, rank, size, timeout)
        self._global_rank = dist.get_rank() if dist.is_initialized() else rank
        set_global_rank(self._global_rank)

    @property
    def options(self):
        return self._gloo.options

    def getBackendName(self):
        return "hccl"

    def set_timeout(self, timeout):
        self._gloo.set_timeout(timeout)

    def allreduce(self, tensors, opts):
        check_tensors(tensors)
        for tensor in _on_host(tensors):
            tensor.copy_(self._reduced(tensor, opts, ALL_REDUCIBLE))
        return self._finished(tensors)

    allreduce_coalesced = allreduce

    def reduce(self, tensors, opts):
        check_tensors(tensors)
        (tensor,) = _on_host(tensors)
        total = self._reduced(tensor, opts)
        is_root = self.rank() == opts.rootRank
        if is_root:
            tensor.copy_(total)
        return self._finished(tensors, received=is_root)

    def reduce_scatter(self, outputs, input_lists, opts):
        check_tensors(outputs)
        check_tensors(input_lists[0], contiguous=False)
        totals = [self._reduced(part, opts) for part in _on_host(input_lists[0])]
        (output,) = _on_host(outputs)
        output.copy_(totals[self.rank()].view_as(output))
        return self._finished(outputs)

    def reduce_scatter_single(self, output, whole, opts):
        self._check_share(output, whole)
        host_output, host_whole = _on_host([output, whole])
        shares = self._reduced(host_whole, opts).view(self.size(), *output.shape)
        host_output.copy_(shares[self.rank()])
        return self._finished([output])

    def broadcast(self, tensors, opts):
        check_tensors(tensors)
        self._gloo.broadcast(_on_host(tensors), opts).wait()
        return self._finished(tensors, received=self.rank() != opts.rootRank)

    def allgather(self, output_lists, inputs, opts):
        check_tensors(inputs)
        check_tensors(output_lists[0], contiguous=False)
        self._gloo.allgather([_on_host(output_lists[0])], _on_host(inputs), opts).wait()
        return self._finished(output_lists[0])

    def all_gather_single(self, whole, share, opts):
        self._check_share(share, whole)
        host_whole, host_share = _on_host([whole, share])
        self._gloo.allgather([list(host_whole.view(self.size(), -1))], [host_share.view(-1)], opts).wait()
        return self._finished([whole])

    def gather(self, output_lists, inputs, opts):
        """HCCL has no gather, but the real package patches ``dist.gather`` so that it works."""
        outputs = output_lists[0] if output_lists else []
        check_tensors([*outputs, *inputs])
        self._gloo.gather([_on_host(tensors) for tensors in output_lists], _on_host(inputs), opts).wait()
        return self._finished(outputs)

    def scatter(self, outputs, input_lists, opts):
        check_tensors(outputs)
        self._gloo.scatter(_on_host(outputs), [_on_host(tensors) for tensors in input_lists], opts).wait()
        return self._finished(outputs)

    def all_to_all_single(self, output, source, output_splits, input_splits, opts):
        check_tensors([output, source])
        is_even = not output_splits and not input_splits
        if output.dtype != source.dtype or (is_even and output.numel() != source.numel()):
            raise RuntimeError("Tensors are not equal in size or data type")
        check_splits(input_splits, source, self.size())
        check_splits(output_splits, output, self.size())
        self._gloo.all_to_all_single(*_on_host([output, source]), output_splits, input_splits, opts).wait()
        return self._finished([output])

    def alltoall(self, outputs, inputs, opts):
        check_tensors([*outputs, *inputs])
        self._gloo.alltoall(_on_host(outputs), _on_host(inputs), opts).wait()
        return self._finished(outputs)

    def barrier(self, opts):
        self._gloo.barrier(opts).wait()
        return self._finished([])

    def send(self, tensors, destination, tag):
        check_tensors(tensors)
        _faults.delay_if_slow(self._global_rank)
        return _Transfer(self._gloo.send(_on_host(tensors), destination, ONLY_TAG))

    def recv(self, tensors, source, tag):
        check_tensors(tensors)
        _faults.delay_if_slow(self._global_rank)
        buffers = _on_host(tensors)
        gloo_work = self._gloo.recv(buffers, source, ONLY_TAG)
        return _Transfer(gloo_work, lambda: _faults.corrupt_if_faulty(self._global_rank, buffers))

    def recv_anysource(self, tensors, tag):
        raise RuntimeError("ProcessGroupHCCL does not support recv from any source")

    def _check_share(self, share, whole):
        check_tensors([share, whole])
        if share.dtype != whole.dtype:
            raise RuntimeError("output tensor must have the same type as input tensor")
        if share.numel() * self.size() != whole.numel():
            raise RuntimeError("the whole tensor must be world_size times the size of one rank's share")

    def _reduced(self, tensor, opts, supported=REDUCIBLE):
        """The reduction over all ranks of a host tensor, as a new tensor."""
        check_reduction(tensor, opts.reduceOp, supported)
        averages = opts.reduceOp == dist.ReduceOp.AVG
        gloo_opts = c10d.AllreduceOptions()
        gloo_opts.reduceOp = dist.ReduceOp.SUM if averages else opts.reduceOp
        gloo_opts.timeout = opts.timeout
        # Gloo lacks int16, and HCCL itself widens the other two.
        widens = tensor.dtype in (torch.int16, torch.uint8, torch.bool)
        total = tensor.to(torch.int32 if widens else tensor.dtype, copy=True, memory_format=torch.contiguous_format)
        self._gloo.allreduce([total], gloo_opts).wait()
        return total / self.size() if averages else total

    def _finished(self, results, received=True):
        _faults.delay_if_slow(self._global_rank)
        if received:
            _faults.corrupt_if_faulty(self._global_rank, results)
        future = torch.futures.Future()
        future.set_result(results)
        return c10d._create_work_from_future(future)


class HcclBackend(_Collectives, c10d.Backend):
    # Torch looks these up on the subclass, and recurses without end if it finds its own properties.
    supports_coalescing = False
    supports_reconfigure = False
    supports_shrinking = False
    supports_splitting = False
    supports_time_estimate = False
    supports_window = False


class HcclGroup(_Collectives, dist.ProcessGroup):
    """For torch 2.11, where Python can subclass only the group. It has the collectives that DDP and FSDP use."""

    _allgather_base = _Collectives.all_gather_single
    _reduce_scatter_base = _Collectives.reduce_scatter_single
    alltoall_base = _Collectives.all_to_all_single

    def __init__(self, store, rank, size, timeout):
        super().__init__(store, rank, size, timeout)
        # A group keeps its name and its device types in a backend.
        self._register_backend(torch.device("npu"), self.BackendType.CUSTOM, self._gloo)
        self._set_default_backend(self.BackendType.CUSTOM)


def create(store, rank, size, timeout):
    kind = HcclBackend if hasattr(c10d.Backend, "all_gather_single") else HcclGroup
    return kind(store, rank, size, timeout)
