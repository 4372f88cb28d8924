"""Loads cuda-bindings, and turns the status of each of its calls into an exception."""

import importlib
from collections.abc import Callable
from typing import Any

import torch


class DriverOutOfMemory(RuntimeError):
    """The driver allocates by itself, and cannot use the free memory that torch keeps."""


def _remedy() -> str:
    """Left to choose, pip takes the newest CUDA's packages, which an older driver cannot serve."""
    packages = "cuda-bindings nvidia-cuda-nvrtc"
    if major := (torch.version.cuda or "").partition(".")[0]:
        compiler = "nvidia-cuda-nvrtc-cu12" if major == "12" else f'"nvidia-cuda-nvrtc=={major}.*"'
        packages = f'"cuda-bindings=={major}.*" {compiler}'
    return f"It comes with most CUDA builds of torch; otherwise, pip install {packages}"


def library(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise RuntimeError(f"cuda-bindings did not load ({error}). {_remedy()}") from error


def checked(function: Callable[..., Any], *args: Any) -> Any:
    """The call's result, if it has one."""
    try:
        status, *results = function(*args)
    except (RuntimeError, OSError) as error:  # the library, or this function in it, is missing
        message = f"{function.__name__} could not be called: {error}"
        if function.__name__.startswith("nvrtc"):
            message += f"\nThe kernels need NVRTC. {_remedy()}"
        raise RuntimeError(message) from error
    if status != 0:
        name = getattr(status, "name", status)
        kind = DriverOutOfMemory if name == "CUDA_ERROR_OUT_OF_MEMORY" else RuntimeError
        raise kind(f"{function.__name__} failed with {name}.")
    return results[0] if len(results) == 1 else results
