"""A simulated accelerator, for machines that have none. `install()` makes the device "sim".

It is a backend of torch's PrivateUse1 kind, written in Python. A tensor on it is a real
`torch.Tensor` whose storage points into the host's memory, and each operator runs the CPU's kernel
on that memory. So the values, the views and autograd's device thread are all real. It imitates
the ways in which CUDA is stricter than a CPU, or just different:

- Tensors and generators of two devices cannot be mixed, and `.numpy()` fails.
- Reading a value, or copying between devices, is a host sync. `STATE.syncs` counts them.
- A generator's state has 16 bytes, and two draws of n numbers differ from one draw of 2n.
- `eigh` chooses other signs than on the CPU, and another basis where eigenvalues repeat.
- Its process group, "simccl", cannot send a tensor that is on the CPU, as NCCL cannot.

It has no streams, no compiler, no sparse tensors and no recurrent kernels. Installing it changes
torch for the whole process, so these tests run apart from the others. It needs torch 2.13.
"""

import struct
import weakref
from dataclasses import dataclass, field
from functools import partial, partialmethod

import torch
import torch.distributed as dist
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

NAME, COLLECTIVES = "sim", "simccl"

aten, HostGenerator = torch.ops.aten, torch.Generator
CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

# On CUDA these wait for the device, because the host needs a value or the size of a result.
SYNCHRONISING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"}
SYNCHRONISING |= {"_unique2", "unique_consecutive", "_linalg_eigh"}
INDEXING = {"index", "index_put_", "_index_put_impl_"}
TAKE_HOST_SCALARS = {"where", "fill_", "masked_fill_", "index_fill_"} | INDEXING
# torch builds these from a backend's own operators, which this one does not have.
WHOLE = {"copy_", "convolution", "convolution_backward", "_foreach_norm"}
AUTOCAST = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "conv1d", "conv2d", "conv3d")


@dataclass
class State:
    """What tests can read and set.

    Attributes:
        lacks: The names of operators that raise, perhaps followed by " of int64". With "float64"
            among them, no tensor may have that dtype.
        storages: Those that are alive on the device.
        pending: The host's storages that a non-blocking copy has been asked to read.
    """

    syncs: int = 0
    lacks: set = field(default_factory=set)
    storages: weakref.WeakSet = field(default_factory=weakref.WeakSet)
    pending: list = field(default_factory=list)


STATE = State()
_libraries = []  # A library's kernels are removed when it is collected.
_generators = weakref.WeakValueDictionary()  # By address, as the dispatcher drops the subclass.


def _device_storage(host):
    """Returns a storage on the device that shares, and keeps alive, one on the host."""
    device = torch.device(NAME, 0)
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), device, host.nbytes())
    storage.host = host
    STATE.storages.add(storage)
    return storage


def _geometry(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def as_host(tensor):
    """Returns a tensor on the CPU with the same memory."""
    if tensor.is_cpu:
        return tensor
    storage = getattr(tensor.untyped_storage(), "host", None) or torch.UntypedStorage()
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(storage, *_geometry(tensor))


def _as_device(host, tensor=None):
    """Points `tensor`, or else a new one on the device, at the memory of `host`."""
    if host.dtype == torch.float64 and "float64" in STATE.lacks:
        raise TypeError("this device has no float64")
    if tensor is None:
        tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    arguments = tensor, _device_storage(host.untyped_storage()), *_geometry(host)
    return aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNELS, *arguments)


def _note_copy(target, source, non_blocking=False):
    if target.device != source.device:
        STATE.syncs += not non_blocking
        STATE.pending += [weakref.ref(source.untyped_storage())] * (non_blocking and source.is_cpu)


def _require_one_device(operator, name, args, kwargs):
    if name in INDEXING:  # Indices may be on the host, but sending them is a sync. So is a mask.
        indices = [index for index in args[1] if index is not None]
        STATE.syncs += sum(index.is_cpu or index.dtype == torch.bool for index in indices)
        args = args[0], None, *args[2:]
    schema = operator._schema.arguments
    written = [arg for arg, formal in zip(args, schema, strict=False) if formal.is_write]
    written = {*map(id, tree_leaves([written, kwargs.get("out")]))}
    takes_scalars = torch.Tag.pointwise in operator.tags or name in TAKE_HOST_SCALARS
    for tensor in filter(torch.is_tensor, tree_leaves([args, kwargs])):
        if tensor.is_cpu and (tensor.ndim or not takes_scalars or id(tensor) in written):
            raise RuntimeError(f"{operator} expected all tensors on one device, {NAME} or cpu")


def _other_eigh(matrix, triangle="L", compute_v=True):
    """Decomposes the matrix with its rows and columns reversed, and so rounds differently."""
    values, vectors = aten._linalg_eigh(matrix.flip(-1, -2), "U" if triangle == "L" else "L")
    return values, vectors.flip(-2)


def _run(operator, *args, **kwargs):
    """The kernel of every operator that touches values."""
    name, schema, function = operator.overloadpacket.__name__, operator._schema.arguments, operator
    is_int64 = bool(args) and getattr(args[0], "dtype", None) == torch.int64
    if name in STATE.lacks or (is_int64 and f"{name} of int64" in STATE.lacks):
        raise NotImplementedError(f"{operator} is not implemented for this device")
    STATE.syncs += name in SYNCHRONISING
    if name == "copy_":
        _note_copy(*args)
    else:
        _require_one_device(operator, name, args, kwargs)

    if (generator := kwargs.get("generator")) is not None:
        if generator._cdata not in _generators:
            raise RuntimeError(f"{operator} expected a generator on {NAME}, but found cpu")
        kwargs["generator"] = _generators[generator._cdata].next_stream()
    if any(formal.name == "device" for formal in schema):
        kwargs["device"] = torch.device("cpu")
    # A number that stood for a tensor comes here as a number again, and needs another overload.
    given = zip(args, schema, strict=False)
    if any(isinstance(arg, int | float) and str(formal.type) == "Tensor" for arg, formal in given):
        function = operator.overloadpacket
    elif operator is aten._linalg_eigh.default:
        function = _other_eigh

    aliases = {}

    def down(tensor):
        host = as_host(tensor)
        aliases[id(host)] = tensor, host, (host.data_ptr(), _geometry(host))
        return host

    def up(host):
        return aliases[id(host)][0] if id(host) in aliases else _as_device(host)

    args, kwargs = tree_map_only(torch.Tensor, down, (args, kwargs))
    result = function(*args, **kwargs)
    for tensor, host, before in aliases.values():
        if tensor is not host and before != (host.data_ptr(), _geometry(host)):
            _as_device(host, tensor)  # The operator has resized it.
    return tree_map_only(torch.Tensor, up, result)


def _run_in_autocast(operator, *args, **kwargs):
    def lowered(tensor):
        is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(torch.get_autocast_dtype(NAME)) if is_eligible else tensor

    with torch.autocast(NAME, enabled=False):
        return operator(*tree_map_only(torch.Tensor, lowered, args), **kwargs)


def _register_kernels():
    kernels, every_namespace = (torch.library.Library(name, "IMPL") for name in ("aten", "_"))
    _libraries.extend([kernels, every_namespace])
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, qualified)
        if namespace != "aten" or has_kernel("CompositeImplicitAutograd"):
            continue
        if name in WHOLE or has_kernel("CPU"):
            operator = getattr(getattr(aten, name), overload or "default")
            if operator.is_view or name in ("set_", "is_set_to"):  # These touch no values.
                kernels.impl(operator, partial(operator.redispatch, CPU_KERNELS), "PrivateUse1")
            else:
                kernels.impl(operator, partial(_run, operator), "PrivateUse1")
    every_namespace.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in AUTOCAST:
        lowering = partial(_run_in_autocast, getattr(aten, name).default)
        kernels.impl(name, lowering, "AutocastPrivateUse1")


class DeviceGenerator(HostGenerator):
    """A seed and a count of draws, as CUDA's generator is a seed and an offset."""

    def __init__(self):
        _generators[self._cdata] = self.manual_seed(0)

    @property
    def device(self):
        return torch.device(NAME, 0)

    def manual_seed(self, seed):
        self._seed, self._draws = seed, 0
        return self

    def initial_seed(self):
        return self._seed

    def get_state(self):
        packed = bytearray(struct.pack("QQ", self._seed, self._draws))
        return torch.frombuffer(packed, dtype=torch.uint8).clone()

    def set_state(self, state):
        if not (state.is_cpu and state.dtype == torch.uint8 and len(state) == 16):
            raise RuntimeError("the generator's state must be 16 bytes on the CPU")
        self._seed, self._draws = struct.unpack("QQ", bytes(state.tolist()))
        return self

    def next_stream(self):
        self._draws += 1
        return HostGenerator().manual_seed(hash((self._seed, self._draws)) % 2**32)


class _GeneratorFactory(type):
    """Stands in for `torch.Generator`, which cannot make one for a backend in Python."""

    def __call__(cls, device="cpu"):
        return DeviceGenerator() if torch.device(device).type == NAME else HostGenerator(device)

    def __instancecheck__(cls, instance):
        return isinstance(instance, HostGenerator)


class _Event(torch.cpu.Event):
    pass


class _Stream(torch.cpu.Stream):
    def record_event(self, event=None):
        return event or _Event()

    def wait_event(self, event):
        pass

    def synchronize(self):
        pass


class _Backend(backend_registration._DummyBackendModule):
    """This becomes `torch.sim`. Its default generator is the CPU's, and its streams do nothing."""

    Event, Stream, stream = _Event, _Stream, staticmethod(torch.cpu.stream)

    def current_stream(self, device=None):
        return _Stream()

    def set_device(self, device):
        pass

    def synchronize(self, device=None):
        pass

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


def _replace_the_allocator():
    """A backend in Python has none, but copying, saving and FSDP2 would use it."""
    clone, resize = torch.UntypedStorage.clone, torch.UntypedStorage.resize_

    def cloned(storage):
        return _device_storage(clone(storage.host)) if hasattr(storage, "host") else clone(storage)

    def resized(storage, size):
        return storage if hasattr(storage, "host") else resize(storage, size)

    def restored(storage, location):
        return _device_storage(storage) if location.startswith(NAME) else None

    def on_host(method):
        return lambda storage, *args: method(getattr(storage, "host", storage), *args)

    torch.UntypedStorage.clone, torch.UntypedStorage.resize_ = cloned, resized
    for name in ("_write_file", "_set_from_file"):  # `pickle` reads and writes with these.
        setattr(torch.UntypedStorage, name, on_host(getattr(torch.UntypedStorage, name)))
    torch.serialization.register_package(0, lambda storage: None, restored)


class _Collectives(dist.ProcessGroup):
    """A process group that refuses tensors on the CPU, as NCCL does. gloo does the sending."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return COLLECTIVES

    @property
    def group_name(self):
        return dist.distributed_c10d._world.pg_names[self]

    @property
    def _device_types(self):
        return [torch.device(NAME)]

    def _send(self, name, *args):
        if any(t.is_cpu for t in tree_leaves(args) if torch.is_tensor(t)):
            raise RuntimeError(f"{COLLECTIVES} has no backend for tensors on the CPU")
        work = getattr(self._gloo, name)(*tree_map_only(torch.Tensor, as_host, args))
        work.wait()
        return work

    allreduce = partialmethod(_send, "allreduce")
    broadcast = partialmethod(_send, "broadcast")
    allgather = partialmethod(_send, "allgather")
    scatter = partialmethod(_send, "scatter")
    all_gather_single = partialmethod(_send, "_allgather_base")
    all_to_all_single = partialmethod(_send, "alltoall_base")
    reduce_scatter_single = partialmethod(_send, "_reduce_scatter_base")

    def all_gather_single_coalesced(self, outputs, inputs, options):
        return [self.all_gather_single(*pair) for pair in zip(outputs, inputs, strict=True)][-1]


def install():
    """Returns the device. It must be called once, before the process's first backward pass."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    _register_kernels()
    _replace_the_allocator()
    dist.Backend.register_backend(COLLECTIVES, _Collectives, devices=[NAME])
    torch.Generator = _GeneratorFactory("Generator", (), {"__module__": "torch"})
    # Otherwise `net.to()` would make new parameters for this backend, which it does not for CUDA.
    torch.__future__.set_swap_module_params_on_conversion(True)
    return torch.device(NAME, 0)
