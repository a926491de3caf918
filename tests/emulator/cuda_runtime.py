"""Replaces the functions by which CuPy calls CUDA's driver and runtime."""

import collections
import ctypes
import threading

import cuda_kernels

_python, _libc = ctypes.pythonapi, ctypes.CDLL(None)
_python.PyCapsule_GetName.restype = ctypes.c_char_p
_python.PyCapsule_GetName.argtypes = [ctypes.py_object]
_python.PyCapsule_SetPointer.argtypes = [ctypes.py_object, ctypes.c_void_p]
_libc.aligned_alloc.restype = ctypes.c_void_p
_libc.aligned_alloc.argtypes = [ctypes.c_size_t, ctypes.c_size_t]
_libc.free.argtypes = [ctypes.c_void_p]

#: The latest copies between the host and a device, as ``(direction, bytes)``, for tests to count.
copies = collections.deque(maxlen=10_000)
_DIRECTIONS = {1: "to device", 2: "to host"}

_thread = threading.local()
#: Compute capability 8.0. Every other attribute of a device, such as a limit, is 1024.
_ATTRIBUTES = {75: 8, 76: 0}
_MAKE_A_HANDLE = """eventCreate eventCreateWithFlags streamCreate streamCreateWithFlags
    streamCreateWithPriority"""
_DO_NOTHING = """_ensure_context _deviceEnsurePeerAccess deviceCanAccessPeer deviceEnablePeerAccess
    deviceSynchronize eventDestroy eventQuery eventRecord eventSynchronize pointerGetMemoryType
    streamDestroy streamIsCapturing streamQuery streamSynchronize streamWaitEvent"""


def _ctype(declaration):
    if "PyObject" in declaration or "__pyx_obj" in declaration:
        return ctypes.py_object
    kind = declaration.replace("__pyx_skip_dispatch", "").strip()
    return {"int": ctypes.c_int, "unsigned int": ctypes.c_uint}.get(kind, ctypes.c_ssize_t)


def _callback(function, signature):
    """`function` as a C function of a signature such as ``int (size_t, int skip_dispatch)``."""
    result, _, rest = signature.partition("(")
    parameters = [each for each in rest.rstrip(")").split(",") if each.strip() != "void"]
    own = next((i for i, each in enumerate(parameters) if "skip_dispatch" in each), None)

    def call(*arguments):
        value = function(*arguments[:own])
        return 0 if value is None else value

    callback = ctypes.PYFUNCTYPE(_ctype(result), *map(_ctype, parameters))(call)
    _python.Py_IncRef(ctypes.py_object(callback))  # CuPy calls it until the very end.
    return ctypes.cast(callback, ctypes.c_void_p)


def _replace(module, **functions):
    """Python finds a function in the module, and other Cython modules in ``__pyx_capi__``."""
    for name, function in functions.items():
        if hasattr(module, name):
            setattr(module, name, function)
        if capsule := module.__pyx_capi__.get(name):
            signature = _python.PyCapsule_GetName(capsule).decode()
            _python.PyCapsule_SetPointer(capsule, _callback(function, signature))


def install():
    # The runtime's module takes the driver's functions, so it is imported after those are replaced.
    from cupy_backends.cuda.api import driver

    _replace(
        driver,
        moduleLoadData=cuda_kernels.load_module,
        moduleGetFunction=cuda_kernels.get_function,
        moduleUnload=lambda *_: 0,
        launchKernel=cuda_kernels.launch,
        funcGetAttribute=lambda *_: 1024,
    )
    from cupy_backends.cuda.api import runtime

    # These may be called while Python shuts down, so they hold what they need.
    def allocate(size, *_, aligned_alloc=_libc.aligned_alloc):
        return aligned_alloc(512, (size + 1023) // 512 * 512)

    def free(pointer, release=_libc.free):
        release(pointer)

    def copy(target, source, size, kind, *_):
        if kind in _DIRECTIONS:
            copies.append((_DIRECTIONS[kind], size))
        ctypes.memmove(target, source, size)

    def copy_between_devices(target, _, source, __, size, *___):
        ctypes.memmove(target, source, size)

    def fill(pointer, byte, size, *_):
        ctypes.memset(pointer, byte, size)

    _replace(
        runtime,
        driverGetVersion=lambda: 13000,
        runtimeGetVersion=lambda: 13000,
        _getCUDAMajorVersion=lambda: 13,
        getDeviceCount=lambda: 2,
        getDevice=lambda: getattr(_thread, "device", 0),
        setDevice=lambda number: setattr(_thread, "device", number),
        deviceGetAttribute=lambda attribute, _: _ATTRIBUTES.get(attribute, 1024),
        pointerGetAttributes=lambda _: runtime.PointerAttributes(0, 0, 0, 0),
        **dict.fromkeys(["malloc", "hostAlloc"], allocate),
        **dict.fromkeys(["free", "freeHost"], free),
        **dict.fromkeys(["memcpy", "memcpyAsync"], copy),
        **dict.fromkeys(["memcpyPeer", "memcpyPeerAsync"], copy_between_devices),
        **dict.fromkeys(["memset", "memsetAsync"], fill),
        **dict.fromkeys(_MAKE_A_HANDLE.split(), lambda *_: 1),
        **dict.fromkeys(_DO_NOTHING.split(), lambda *_: 0),
    )
