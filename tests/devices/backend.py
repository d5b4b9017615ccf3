"""A second device, `second:0` and `second:1`, for a machine that has only a CPU.

Like CUDA, it has real values, storages and views; addresses that the host cannot read; an autograd
thread per device; errors for mixed devices; `.data =` across devices; pinned memory; and autocast.
Its kernels are the CPU's. Nothing is asynchronous, and there is no cuDNN, NCCL or graph capture.
"""

import collections
import contextlib
import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import torch

SOURCE = Path(__file__).with_suffix(".cpp")
TORCH = Path(torch.__file__).parent


class NoCompiler(RuntimeError):
    pass


def build():
    """The path of the library, which is compiled once for each source and each torch."""
    key = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    library = cache / "subclasskit-tests" / f"second-{key}.so"
    if library.exists():
        return library
    compiler = os.environ.get("CXX", "c++")
    if shutil.which(compiler) is None:
        raise NoCompiler(f"the second device needs a C++ compiler, and {compiler!r} was not found")
    library.parent.mkdir(parents=True, exist_ok=True)
    # Processes that build at once each write a file of their own, and renaming is atomic.
    draft = library.with_suffix(f".{os.getpid()}")
    command = [compiler, "-std=c++20", "-O0", "-w", "-shared", "-fPIC", SOURCE, "-o", draft]
    command += [f"-I{TORCH}/include", f"-L{TORCH}/lib", "-lc10", "-ltorch_cpu"]
    subprocess.run(command, check=True)
    return draft.replace(library)


@functools.cache
def _library():
    path = build()
    torch.utils.rename_privateuse1_backend("second")
    return ctypes.CDLL(str(path))


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    x, h = _biased(input_gates, input_bias), _biased(hidden_gates, hidden_bias)
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = x.chunk(3, 1), h.chunk(3, 1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return new + (x_keep + h_keep).sigmoid() * (hidden - new), x


def _biased(gates, bias):
    return gates if bias is None else gates + bias


@functools.cache
def _register_rnn_cells():
    """torch calls these on any accelerator, and the CPU has no kernel to fall back to."""
    kernels = torch.library.Library("aten", "IMPL")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        kernels.impl("_thnn_fused_gru_cell", _gru_cell, key)
    return kernels


def install(*, handles=False):
    """Registers the device, for good. Call it once, before the process's first backward.

    With `handles`, `data_ptr()` is a handle plus an offset, as on MPS, and is no address.
    """
    library = _library()
    if handles:
        library.second_use_handles()
    _register_rnn_cells()
    module = types.ModuleType("torch.second")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 2,
        current_device=torch.accelerator.current_device_index,
        set_device=torch.accelerator.set_device_index,
        device=lambda device: torch.accelerator.device_index(getattr(device, "index", device)),
        synchronize=lambda device=None: None,
        _is_in_bad_fork=lambda: False,
        # Random kernels are the CPU's too, and draw from its generator.
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        Stream=lambda *args, **kwargs: torch.Stream("second"),
        Event=lambda *args, **kwargs: torch.Event("second"),
        current_stream=lambda device=None: torch.accelerator.current_stream(device),
        stream=lambda stream: contextlib.nullcontext(),
    )
    torch._register_device_module("second", module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    return torch.device("second", 0)


@contextlib.contextmanager
def host_syncs():
    """Counts the calls that would wait for a GPU, by the nearest line outside torch and cause."""
    seen = collections.Counter()

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p)
    def note(why):
        frame = sys._getframe().f_back
        while frame and frame.f_code.co_filename.startswith(f"{TORCH}{os.sep}"):
            frame = frame.f_back
        where = f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "autograd"
        seen[where, why.decode()] += 1

    _library().second_on_sync(note)
    try:
        yield seen
    finally:
        _library().second_on_sync(None)
