"""A second device for machines without one. It has real values, and is as strict as CUDA.

Its tensors say that they are on `meta:0`, and each keeps its values in a tensor on the CPU. No
dispatch mode is involved, so it works in every thread, and whatever modes come and go.

It has graphs with the rules of CUDA's: a capture changes no tensor, refuses to wait, and fixes the
values that it reads from the host. It does not simulate the order of streams, pinned memory, a
generator of the device's own, CUDA's choice of kernels, `torch.compile` or autocast. Code under
`if device.type == "cuda"` does not run.
"""

import re
import sys
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tag, Tensor
from torch.utils._python_dispatch import _disable_current_modes

from alf_ddp.distributed.processes.hardware import choose_devices

# With an index, since `torch.tensor` drops the values that it is given for plain `meta`.
DEVICE = torch.device("meta:0")

_COPIES = {"copy", "_foreach_copy"}
_INDEXING = {"index", "index_put", "_index_put_impl"}
_TAKE_SCALARS = {"fill", "masked_fill", "index_fill", "floor_divide", *_INDEXING}
_WAITING = {Tag.data_dependent_output, Tag.dynamic_output_shape}

_kernels, _waits, _copies, _launches = Counter(), Counter(), Counter(), Counter()
COUNTS = SimpleNamespace(kernels=_kernels, waits=_waits, copies=_copies, launches=_launches)
_cuda = SimpleNamespace(capturing=None, sync_debug_mode=0)


@contextmanager
def simulated_device():
    """Within this, a run that asks for any device but `cpu` gets `DEVICE`.

    It gives counters by the names of kernels: `kernels` for all that ran on the device, `waits` for
    those that the host would have waited for, and `copies` for those that brought the host's data.
    `launches` leaves out views, and has "graph" in place of all the kernels of a graph.
    """

    def choose(request, num_workers):
        return [request if request == "cpu" else str(DEVICE)] * num_workers

    for counter in (_kernels, _waits, _copies, _launches):
        counter.clear()
    with ExitStack() as stack:
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        with warnings.catch_warnings(action="ignore"):  # of replacing torch's own kernels
            for kernel in _factories():
                library.impl(kernel, partial(_run, kernel), "Meta", allow_override=True)
        fused = sys.modules["torch.optim.optimizer"], "_get_fused_kernels_supported_devices"
        stack.enter_context(patch.object(*fused, lambda: ["cpu", DEVICE.type]))
        # As on the way to a GPU, parameters then stay the same objects.
        swap = torch.__future__, "_swap_module_params_on_conversion"
        stack.enter_context(patch.object(*swap, True))
        # A worker that joins a job takes any device but the CPU for a GPU.
        stack.enter_context(
            patch.multiple(
                torch.cuda,
                set_device=lambda device: None,
                current_device=lambda: DEVICE,  # which no real stream is cached under
                mem_get_info=lambda device=None: (2**34, 2**34),
                Stream=lambda device: None,
                stream=lambda stream: nullcontext(),
                synchronize=lambda: _waits.update(["synchronize"]),
                get_sync_debug_mode=lambda: _cuda.sync_debug_mode,
                set_sync_debug_mode=partial(setattr, _cuda, "sync_debug_mode"),
                CUDAGraph=Graph,
            )
        )
        stack.callback(_replace, choose, choose_devices)
        _replace(choose_devices, choose)
        yield COUNTS


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`."""

    def capture_begin(self, capture_error_mode):
        self.calls, self.before = [], []
        _cuda.capturing = self

    def capture_end(self):
        _cuda.capturing = None
        with _disable_current_modes(), torch.no_grad():
            for tensor, old in reversed(self.before):
                tensor.copy_(old)

    def replay(self):
        _launches["graph"] += 1
        with torch.no_grad():
            for kernel, args, kwargs, results in self.calls:
                _kernels[_describe(kernel)[0]] += 1
                for result, value in zip(results, _tensors([kernel(*args, **kwargs)]), strict=True):
                    if not result.is_set_to(value):
                        result.copy_(value)


class DeviceTensor(Tensor):
    """Its memory is that of `on_host`, so views share a storage as on a real device."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_meta = False  # or `load_state_dict` would take it to have no values

    def __new__(cls, on_host):
        layout = on_host.shape, on_host.stride(), on_host.storage_offset()
        tensor = Tensor._make_wrapper_subclass(cls, *layout, dtype=on_host.dtype, device=DEVICE)
        tensor.on_host = on_host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, kernel, types, args=(), kwargs=None):
        return _run(kernel, *args, **(kwargs or {}))

    @property
    def data(self):
        return Tensor.data.__get__(self)

    @data.setter
    def data(self, other):
        Tensor.data.__set__(self, other)
        self.on_host = other.on_host

    def untyped_storage(self):
        return self.on_host.untyped_storage()

    def data_ptr(self):
        return self.on_host.data_ptr()

    def new_tensor(self, data, *, device=None, **options):
        return super().new_tensor(data, device=device or DEVICE, **options)  # keeps the index

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {DEVICE} device type tensor to numpy.")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.detach().cpu().tolist()

    def __format__(self, spec):
        return format(self.detach().cpu(), spec)

    def __repr__(self):
        return f"DeviceTensor({self.on_host})"


def _run(kernel, /, *args, **kwargs):
    """Calls the CPU's kernel, if CUDA's would have taken these arguments."""
    name, writes = _describe(kernel)
    given = dict(zip(writes, args, strict=False)) | kwargs
    changed = _tensors([value for key, value in given.items() if writes[key]])
    if name not in _COPIES:
        _refuse_mixing(kernel, name, given, changed)
    target = kwargs.get("device") or DEVICE
    stays = target == DEVICE
    assert stays or target.type == "cpu", f"only {DEVICE} is simulated, not {target}"
    _kernels[name] += 1
    _launches[name] += not (kernel.is_view or "empty" in name)
    if not stays or _has_to_wait(kernel, name, given, changed):
        if _cuda.capturing or _cuda.sync_debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        _waits[name] += 1
    hosts = [x for x in _tensors(given.values()) if not isinstance(x, DeviceTensor)]
    if stays and (any(x.dim() for x in hosts) or (hosts and name in (*_COPIES, "_to_copy"))):
        if _cuda.capturing:
            raise RuntimeError("Cannot copy between CPU and CUDA tensors during CUDA graph capture")
        _copies[name] += 1
    if name == "div" and not isinstance(args[1], DeviceTensor) and kwargs.keys() <= {"out"}:
        kernel, args = _as_product(kernel, args)
    if graph := _cuda.capturing:
        args = _map(lambda x: x if isinstance(x, DeviceTensor) else x.clone(), args)
        graph.before += [(x.on_host, x.on_host.clone()) for x in changed]

    args, kwargs = _unwrapped(args), {key: _unwrapped(value) for key, value in kwargs.items()}
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    result = kernel(*args, **kwargs)
    if graph and not kernel.is_view:
        graph.calls.append((kernel, args, kwargs, _tensors([result])))
    for tensor in changed:
        values = _unwrapped(tensor)
        if (tensor.shape, tensor.stride()) != (values.shape, values.stride()):  # as by `t_`
            tensor.data = DeviceTensor(values)
    if not stays:
        return result
    same = {id(_unwrapped(tensor)): tensor for tensor in changed}
    return _map(lambda x: same[id(x)] if id(x) in same else DeviceTensor(x), result)


def _as_product(kernel, args):
    """CUDA divides floats by a number of the host's by multiplying with its reciprocal."""
    values, number = args[0], float(args[1])
    if not (isinstance(values, Tensor) and values.is_floating_point() and number):
        return kernel, args
    product = getattr(torch.ops.aten, kernel.overloadpacket.__name__.replace("div", "mul"))
    return getattr(product, kernel._overloadname), (values, 1 / number)


def _refuse_mixing(kernel, name, given, changed):
    if len({isinstance(tensor, DeviceTensor) for tensor in _tensors(given.values())}) < 2:
        return
    for key, value in given.items():
        for tensor in _tensors([value]):
            if isinstance(tensor, DeviceTensor) or (name in _INDEXING and key == "indices"):
                continue
            is_read = not any(tensor is each for each in changed)
            is_indexed = name in _INDEXING and key == "self"
            if not (tensor.dim() == 0 and is_read and not is_indexed and _takes_scalars(name)):
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two "
                    f"devices, {DEVICE} and {tensor.device}, in the argument {key} of {kernel}."
                )


def _has_to_wait(kernel, name, given, changed):
    if name in _COPIES:
        return any(tensor.is_cpu for tensor in changed)
    if name in _INDEXING:  # a mask is first turned into positions
        return any(x.dtype == torch.bool and not x.is_cpu for x in _tensors(given["indices"]))
    return not _WAITING.isdisjoint(kernel.tags) and given.get("output_size") is None


@cache
def _describe(kernel):
    """Its name without the mark of working in place, and whether it writes to each argument."""
    arguments = kernel._schema.arguments
    writes = {each.name: bool(each.alias_info and each.alias_info.is_write) for each in arguments}
    return re.sub(r"(?<!_)_$", "", kernel.overloadpacket.__name__), writes


@cache
def _takes_scalars(name):
    """Whether it takes the CPU's tensors without dimensions, as elementwise kernels do."""
    packet = getattr(torch.ops.aten, name.removeprefix("_foreach_"), None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return name in _TAKE_SCALARS or any(Tag.pointwise in each.tags for each in overloads)


@cache
def _factories():
    """The kernels that can make a tensor on a device from none that is there."""
    kernels = []
    for schema in torch._C._jit_get_all_schemas():
        namespace, _, name = schema.name.partition("::")
        if namespace == "aten" and re.search(r"\*.* device=", str(schema)):
            kernels.append(
                getattr(getattr(torch.ops.aten, name), schema.overload_name or "default")
            )
    composite = torch._C.DispatchKey.CompositeImplicitAutograd  # those call the others
    known = [kernel for kernel in kernels if torch._C._dispatch_has_kernel(kernel.name())]
    return [kernel for kernel in known if not kernel.has_kernel_for_dispatch_key(composite)]


def _replace(old, new):
    """In each of the package's modules that has imported it, under whatever name."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "alf_ddp":
            vars(module).update({key: new for key, value in vars(module).items() if value is old})


def _map(function, value):
    if isinstance(value, list | tuple):
        return type(value)([_map(function, each) for each in value])
    return function(value) if isinstance(value, Tensor) else value


def _unwrapped(value):
    return _map(lambda x: x.on_host if isinstance(x, DeviceTensor) else x, value)


def _tensors(values):
    flat = [x for each in values for x in (each if isinstance(each, list | tuple) else [each])]
    return [x for x in flat if isinstance(x, Tensor)]
