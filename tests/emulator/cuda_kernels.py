"""Builds the CUDA source that CuPy generates with g++, and runs it on the host."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import threading
from pathlib import Path

_FOLDER = Path(os.environ["EMULATOR_CACHE"], "kernels")
_SHIM = Path(__file__).with_name("shim.h")
_KERNEL = re.compile(r'extern "C"\s+__global__\s+void\s+(?:__launch_bounds__\(.*?\)\s*)?(\w+)')
_LAUNCHER = """
extern "C" void launch_{0}(unsigned* sizes, void** arguments) {{
  emulator::launch([](void** each) {{ emulator::call({0}, each); }}, {1}, sizes, arguments);
}}"""

#: A handle, as CuPy sees it, is a place in one of these.
_modules, _kernels = [None], [None]
_thread = threading.local()


class CannotBuild(BaseException):
    """No ``Exception``, so that code which falls back on another way does not hide it."""


def _compile(source, target, *flags):
    """Other processes may build the same target at the same time."""
    draft = target.with_name(f"{os.getpid()}-{threading.get_ident()}")
    command = ["g++", "-std=c++17", "-O1", "-w", "-fpermissive", "-fPIC", "-U_FORTIFY_SOURCE"]
    command += [*flags, "-o", draft]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    if done.returncode:
        raise CannotBuild(f"the emulator cannot build a kernel:\n{done.stderr[:2000]}")
    draft.replace(target)


def _build(source, includes):
    folder = _FOLDER / hashlib.sha256(_SHIM.read_bytes()).hexdigest()[:16]
    flags = [*includes, f"-I{os.environ['CUDA_PATH']}/include"]
    if not (folder / "shim.h.gch").exists():
        folder.mkdir(parents=True, exist_ok=True)
        _compile("", folder / "shim.h.gch", *flags, "-x", "c++-header", _SHIM)
    has_barriers = int("__syncthreads" in source)
    source += "".join(_LAUNCHER.format(name, has_barriers) for name in _KERNEL.findall(source))
    library = folder / f"{hashlib.sha256(source.encode()).hexdigest()[:32]}.so"
    if not library.exists():
        flags += ["-include", folder / "shim.h", "-shared", "-Wl,-Bsymbolic"]
        _compile(source, library, *flags, "-x", "c++", "-")
    return ctypes.PyDLL(str(library))


def watch_compiler():
    """Builds each source when CuPy compiles it. From there, an exception can reach the test."""
    from cupy.cuda import compiler

    compile_for_cuda = compiler._compile_module_with_cache

    @functools.wraps(compile_for_cuda)
    def compile_for_both(source, options=(), *others, **keywords):
        _thread.module = len(_modules)
        _modules.append(None)
        number, module = _thread.module, compile_for_cuda(source, options, *others, **keywords)
        _modules[number] = _build(source, [each for each in options if each.startswith("-I")])
        return module

    compiler._compile_module_with_cache = compile_for_both


def load_module(image):
    return _thread.module


def get_function(module, name):
    kernel = getattr(_modules[module], f"launch_{name}", None)
    if kernel is None:  # No exception passes CuPy's C code, and doing nothing gives wrong values.
        os.write(2, f"the emulator cannot find the kernel {name}\n".encode())
        os.abort()
    kernel.argtypes, kernel.restype = [ctypes.c_void_p, ctypes.c_void_p], None
    _kernels.append(kernel)
    return len(_kernels) - 1


def launch(kernel, *parameters):
    grid_and_block, arguments = parameters[:6], parameters[8]
    _kernels[kernel]((ctypes.c_uint * 6)(*grid_and_block), arguments)
