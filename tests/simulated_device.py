"""A device that computes on the CPU, and refuses what an accelerator would: mixed devices, NumPy and float64.

Importing this registers a backend for the rest of the process, so only tests/devices_worker.py does.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from netinterp_captum.base.tensors import WITHOUT_FLOAT64

NAME = "simulated"
_setup_privateuseone_for_python_backend(NAME)
WITHOUT_FLOAT64.add(NAME)
torch.autograd.set_multithreading_enabled(False)
aten = torch.ops.aten
INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)

fetched = []  # The shape of every tensor that was copied to the CPU.


class Refused(BaseException):
    """No ``except Exception`` takes this for a limit of the model."""


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, local):
        layout = {"strides": local.stride(), "storage_offset": local.storage_offset(), "dtype": local.dtype}
        remote = cls._make_wrapper_subclass(cls, local.shape, device=f"{NAME}:0", **layout)
        remote.local = local
        return remote

    def __repr__(self):
        return f"Remote({self.local})"

    def __getitem__(self, index):  # PyTorch would build a list's tensor on the device, out of sight.
        parts = index if isinstance(index, tuple) else (index,)
        return super().__getitem__(tuple(torch.tensor(x) if isinstance(x, list) else x for x in parts))

    def __deepcopy__(self, memo):
        twin = Remote(self.local.clone())
        return torch.nn.Parameter(twin, self.requires_grad) if isinstance(self, torch.nn.Parameter) else twin

    def tolist(self):
        return self.local.tolist()

    def numpy(self, force=False):
        if not force:
            raise Refused("numpy() of a tensor on the device")
        return self.local.detach().numpy()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})


def _mapped(change, value):
    """With every tensor changed. It is several times as quick as PyTorch's tree_map."""
    if isinstance(value, list | tuple):
        return [_mapped(change, item) for item in value]
    if isinstance(value, dict):
        return {key: _mapped(change, item) for key, item in value.items()}
    return change(value) if isinstance(value, torch.Tensor) else value


def _run(operation, args, kwargs):
    tensors = []
    _mapped(tensors.append, (args, kwargs))
    remotes = {id(tensor.local): tensor for tensor in tensors if isinstance(tensor, Remote)}
    wanted = kwargs.get("device")
    is_remote = bool(remotes) if wanted is None else torch.device(wanted).type == NAME
    if not (remotes or is_remote):
        return operation(*args, **kwargs)

    if operation is aten.copy_.default:
        is_remote = isinstance(args[0], Remote)
    else:
        # Indices may lie on the CPU, and so may single numbers.
        operands = [args[0], *args[2:3]] if operation in INDEXING else tensors
        if remotes and any(not isinstance(operand, Remote) and operand.ndim for operand in operands):
            raise Refused(f"{operation} mixes devices")
    if not is_remote:
        fetched.append(tuple(args[0].shape))

    def unwrap(value):
        return value.local if isinstance(value, Remote) else value

    def wrap(value):
        if not is_remote:
            return value
        if value.dtype == torch.float64:
            raise Refused(f"{operation} gives float64")
        if operation._schema.is_mutable and id(value) in remotes:
            return remotes[id(value)]
        with torch.inference_mode(
            args[0].is_inference() if operation.is_view else torch.is_inference_mode_enabled()
        ):
            return Remote(value)

    kwargs = kwargs if wanted is None else kwargs | {"device": "cpu"}
    result = operation(*_mapped(unwrap, args), **_mapped(unwrap, kwargs))
    return tuple(_mapped(wrap, result)) if isinstance(result, tuple) else _mapped(wrap, result)


class _Factories(TorchDispatchMode):
    """Sees the operations that make a tensor on the device from none."""

    @classmethod
    def _should_skip_dynamo(cls):  # Nothing is compiled, and its import takes seconds.
        return False

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {}) if types or kwargs else operation(*args)


def _through_the_cpu(make):
    def made(*args, device=None, **kwargs):
        tensor = make(*args, **kwargs)
        return tensor if device is None else tensor.to(device)

    return made


def start():
    """Returns the device's name."""
    _Factories().__enter__()
    torch.tensor, torch.as_tensor = map(_through_the_cpu, (torch.tensor, torch.as_tensor))
    torch.Tensor.new_tensor = lambda self, data: torch.tensor(data, dtype=self.dtype, device=self.device)
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    torch.amp.is_autocast_available = lambda kind: kind != NAME
    return NAME
