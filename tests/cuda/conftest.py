import pytest
import torch
from cuda_rig import stand_in
from cuda_rig.on_host import HostBackend

from amp_kit.ops import backend
from amp_kit.ops.cuda import compiler


@pytest.fixture(autouse=True)
def _one_thread():
    # Idle OpenMP threads spin, and would take the cores from the compilers.
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def driver(monkeypatch):
    """A new stand-in driver. CPU tensors go to the CUDA backend, and through it to this."""
    library = stand_in.library()
    if library is None:
        pytest.skip("NVIDIA's driver is installed, and a process can have only one")
    monkeypatch.setattr(library, "driver", stand_in.StandIn())
    monkeypatch.setattr(backend, "CpuBackend", lambda isa: HostBackend())
    monkeypatch.setattr(backend, "_choices", {})
    monkeypatch.setenv("AMP_KIT_BACKEND", "native")
    # The stand-in reads only names and signatures from an image, so it need not be optimized.
    options = compiler._options
    monkeypatch.setattr(compiler, "_options", lambda *x: [*options(*x), "--Ofast-compile=max"])
    yield library.driver
    assert not library.driver.misuses, library.driver.misuses[0]
