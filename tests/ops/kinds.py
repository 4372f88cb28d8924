"""Every kind of tensor that a user could pass, each made from a plain matrix of at least 2 x 2."""

import warnings

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only


class Subclass(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    """Has no memory of its own, like a quantized weight."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        self.inner = inner
        return self

    def __repr__(self):
        return type(self).__name__

    def __tensor_flatten__(self):
        return ["inner"], None

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        result = function(*args, **kwargs)
        return cls(result) if function is torch.ops.aten.detach.default else result


class Unhelpful(Wrapper):
    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        raise NotImplementedError(function)


def _resized(tensor, nbytes=0):
    tensor.untyped_storage().resize_(nbytes)
    return tensor


def _freed_sparse(x):
    sparse = x.to_sparse()
    _resized(sparse._values())
    return sparse


def _inference(x):
    with torch.inference_mode():
        return x.clone()


def _misaligned(x):
    if x.device.type != "cpu":
        return x
    memory = bytearray(x.nbytes + 1)
    return torch.frombuffer(memory, dtype=x.dtype, offset=1).view(x.shape).copy_(x)


def _leaked_from_vmap(x):
    leaked = []
    torch.vmap(lambda row: leaked.append(row) or row)(x[None])
    return leaked[0]


# These hold the values of the matrix, and can be read and written.
WRITABLE = {
    "parameter": torch.nn.Parameter,
    "not a leaf": lambda x: x.requires_grad_() * 1,
    "double": lambda x: x.double(),
    "transposed": lambda x: x.T.contiguous().T,
    "with gaps": lambda x: torch.stack([x, x], -1)[..., 0],
    "misaligned": _misaligned,
    "negated view": lambda x: torch._neg_view(-x),
    "imaginary part of a conjugate": lambda x: torch.complex(x, -x).conj().imag,
    "inference": _inference,
    "inference with gaps": lambda x: _inference(torch.stack([x, x], -1))[..., 0],
    "subclass": lambda x: x.as_subclass(Subclass),
    "wrapper": Wrapper,
}

# These can be read. With each, what the error says about writing a dense result to it.
READ_ONLY = {
    "coo": (lambda x: x.to_sparse(), "sparse"),
    "hybrid coo": (lambda x: x.to_sparse(1), "sparse"),
    "csr": (lambda x: x.to_sparse_csr(), "sparse"),
    "bsc": (lambda x: x.to_sparse_bsc((1, 1)), "sparse"),
    "expanded": (lambda x: x[0].expand(x.shape), "share memory"),
    "windows": (lambda x: x.as_strided(x.shape, (1, 1)), "share memory"),
    "constant zero": (lambda x: torch._efficientzerotensor(x.shape, device=x.device), "zero"),
    "view of a constant zero": (
        lambda x: torch._efficientzerotensor((2, *x.shape), device=x.device)[1],
        "zero",
    ),
}

REFUSED = {
    "none": (lambda x: None, "not a tensor"),
    "array": (lambda x: x.cpu().numpy(), "not a tensor"),
    "integer": (lambda x: x.int(), "dtype"),
    "bool": (lambda x: x.bool(), "dtype"),
    "float8": (lambda x: x.to(torch.float8_e4m3fn), "dtype"),
    "meta": (lambda x: x.to("meta"), "meta device"),
    "fake": (lambda x: FakeTensorMode().from_tensor(x), "fake"),
    "lazy": (lambda x: torch.nn.UninitializedParameter(), "uninitialized"),
    "nested": (lambda x: torch.nested.nested_tensor(list(x)), "nested"),
    "jagged": (lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged), "nested"),
    "mkldnn": (lambda x: x.cpu().to_mkldnn(), "mkldnn"),
    "freed": (_resized, "freed"),
    "freed view": (lambda x: _resized(torch.stack([x, x])[1]), "freed"),
    "shrunk": (lambda x: _resized(x, x.nbytes - 1), "shrunk"),
    "freed subclass": (lambda x: _resized(x.as_subclass(Subclass)), "freed"),
    "freed inside a wrapper": (lambda x: Wrapper(_resized(x)), "freed"),
    "freed inside a sparse tensor": (_freed_sparse, "freed"),
    "batched": (_leaked_from_vmap, "torch.func"),
    "functional": (torch._to_functional_tensor, "torch.func"),
    "wrapper without operations": (Unhelpful, "lacks an operation"),
}

MAKERS = WRITABLE | {name: maker for name, (maker, _) in (READ_ONLY | REFUSED).items()}


def matrix(device):
    return torch.arange(1.0, 61.0, device=device).view(3, 20).clone()


def make(kind, device):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that some of these are prototypes
        return MAKERS[kind](matrix(device))


def values_of(tensor):
    return torch.zeros(tensor.shape, device=tensor.device).add_(tensor.detach().to_dense())
