"""The parts of cuBLAS and cuRAND that training needs. Anything else of theirs raises."""

import ctypes
import sys
import types
import zlib

import numpy

_DTYPES = tuple(map(numpy.dtype, "fde"))  # By CUDA's number for them.
_generators = [None]


def _view(pointer, dtype, count):
    memory = (ctypes.c_char * (count * numpy.dtype(dtype).itemsize)).from_address(pointer)
    return numpy.frombuffer(memory, dtype)


def _matrix(pointer, kind, stride, rows, columns, is_transposed=False):
    """cuBLAS keeps a matrix column by column, `stride` elements apart."""
    if is_transposed:
        return _matrix(pointer, kind, stride, columns, rows).T
    flat = _view(pointer, _DTYPES[kind], (columns - 1) * stride + rows)
    strides = flat.itemsize, stride * flat.itemsize
    return numpy.lib.stride_tricks.as_strided(flat, (rows, columns), strides)


def _gemm(_, flips_a, flips_b, m, n, k, *operands):
    """CuPy always passes 1 for alpha and 0 for beta, so they are not read."""
    a, b, c = operands[1:4], operands[4:7], operands[8:11]  # A pointer, a dtype and a stride.
    wide = numpy.promote_types(_DTYPES[a[1]], "f")
    left, right = _matrix(*a, m, k, flips_a), _matrix(*b, k, n, flips_b)
    _matrix(*c, m, n)[...] = left.astype(wide) @ right.astype(wide)


def _dgemm(*arguments):
    alpha, a, a_stride, b, b_stride, beta, c, c_stride = arguments[6:]
    _gemm(*arguments[:6], alpha, a, 1, a_stride, b, 1, b_stride, beta, c, 1, c_stride)


def _batched_gemm(*arguments):
    def nth(pointer, kind, stride, step):
        return pointer + number * step * _DTYPES[kind].itemsize, kind, stride

    a, b, c, count = arguments[7:11], arguments[11:15], arguments[16:20], arguments[20]
    for number in range(count):  # noqa: B007
        _gemm(*arguments[:7], *nth(*a), *nth(*b), arguments[15], *nth(*c))


def _create_generator(method):
    _generators.append(None)
    return len(_generators) - 1


def _seed(generator, seed):
    _generators[generator] = numpy.random.default_rng(seed)


def _filler(dtype, draw):
    def fill(generator, pointer, count, *parameters):
        _view(pointer, dtype, count)[...] = draw(_generators[generator], count, *parameters)

    return fill


def _uniform(rng, count):
    return 1 - rng.random(count)  # cuRAND leaves out 0, and not 1.


def _normal(rng, count, mean, deviation):
    return rng.normal(mean, deviation, count)


def _nothing(*_):
    return 0


def _provide(name, **functions):
    from cupy_backends.cuda import libs

    def constant(key):
        if not key.isupper():
            raise AttributeError(f"the emulator has no {name}.{key}")
        return zlib.crc32(key.encode()) % 9973

    module = types.ModuleType(f"{libs.__name__}.{name}")
    vars(module).update(functions, __getattr__=constant)
    sys.modules[module.__name__] = module
    setattr(libs, name, module)


def install():
    _provide(
        "cublas",
        create=lambda: 1,
        destroy=_nothing,
        setMathMode=_nothing,
        gemmEx=_gemm,
        sgemmEx=_gemm,
        dgemm=_dgemm,
        gemmStridedBatchedEx=_batched_gemm,
    )
    _provide(
        "curand",
        createGenerator=_create_generator,
        destroyGenerator=_nothing,
        setGeneratorOffset=_nothing,
        setPseudoRandomGeneratorSeed=_seed,
        generate=_filler("u4", lambda rng, count: rng.integers(2**32, size=count)),
        generateUniform=_filler("f", _uniform),
        generateUniformDouble=_filler("d", _uniform),
        generateNormal=_filler("f", _normal),
        generateNormalDouble=_filler("d", _normal),
    )
