"""Every repair of Chainer 7.8.1: a module, a piece of its source, and what stands in its place.

A replacement keeps the number of lines, so tracebacks stay true, and may use ``_shims``. A piece
that is not found, as in a Chainer that its user has patched, is left alone. The same
holds for releases from 6.0.0 on, so a replacement may use only names that all of them have there.
"""

from __future__ import annotations

import sys

import numpy

_NUMPY = numpy.lib.NumpyVersion(numpy.__version__)

REPAIRS: dict[str, list[tuple[str, str]]] = {}


def _repair(module: str, old: str, new: str, *, since: str = "1.0") -> None:
    """Registers a repair if the installed NumPy is `since` or later."""
    if (_NUMPY.major, _NUMPY.minor) >= tuple(map(int, since.split("."))):
        REPAIRS.setdefault(module, []).append((old, new))


# At import. numpy.distutils and pkg_resources are gone, or warn where they remain. They served
# advice that cannot be followed today: to avoid Accelerate, and to install CuPy 7.
_repair("chainer._environment_check", "import numpy.distutils.system_info", "")
_repair("chainer._environment_check", "import pkg_resources", "")
_repair("chainer._environment_check", "    _check_osx_numpy_backend()\n", "\n")
_repair("chainer._environment_check", "    _check_optional_dependencies()\n", "\n")
for _module in ("chainer.testing.helper", "chainer.testing.doctest_helper"):
    _repair(_module, "import pkg_resources", "pkg_resources = _shims.Requirements")
_repair("chainer.functions.array.as_strided", "np.sctypes", "_shims.SCALAR_TYPES", since="2.0")

# NumPy 2 types a result by its operands' dtypes, where NumPy 1 looked at the values of scalars.
# So sums of float16 or float32 reports stay that narrow, and lose precision without a word...
_repair(
    "chainer.reporter",
    "value = value.as_grad_stopped()\n\n",
    "value = value.as_grad_stopped()\n        value, weight = map(_shims.widen, (value, weight))\n",
    since="2.0",
)
# ...and a numpy.float64 option turns float32 arrays into float64 ones.
for _module, _names in {
    "chainer.functions.normalization.layer_normalization": ["eps"],
    "chainer.functions.normalization.local_response_normalization": ["k", "alpha", "beta"],
}.items():
    for _name in _names:
        _repair(_module, f"self.{_name} = {_name}", f"self.{_name} = float({_name})", since="2.0")
for _old in ("self.hyperparam.eps)", "self.hyperparam.lr)"):
    _repair("chainer.optimizers.smorms3", _old, f"float({_old})", since="2.0")
_repair("chainer.serializers.npz", "numpy.copyto(", "_shims.copy_into(", since="2.0")

# Integers that do not fit a dtype no longer wrap around.
_repair(
    "chainer.dataset.convert",
    "full(shape, padding,",
    "full(shape, _shims.wrap(padding, arrays[0].dtype),",
    since="1.24",
)
_repair(
    "chainer.functions.array.pad_sequence",
    "l:] = self.padding",
    "l:] = _shims.wrap(self.padding, y.dtype)",
    since="1.24",
)

# An array of one element is no longer a number.
_repair(
    "chainer.serializers.npz",
    "value_type(dataset_arr)",
    "_shims.cast(value, dataset_arr)",
    since="1.25",
)
_repair("chainer.serializers.hdf5", "type(value)(numpy.", "_shims.cast(value, numpy.", since="1.25")
_repair("chainermn.iterators.multi_node_iterator", "int(_size)", "int(_size[0])", since="1.25")

# Other things that NumPy or Python has removed, changed or deprecated.
_repair("chainer.functions.array.resize_images", "numpy.float)", "float)", since="1.20")
_repair("chainer.distributions.categorical", "[mg + [", "[list(mg) + [", since="2.0")
_repair(
    "chainermn.communicators._memory_utility", "array(v, copy=False,", "asarray(v,", since="2.0"
)
_repair("chainer.dataset.convert", "array.shape, shape)", "array.shape, out=shape)", since="2.4")
_repair("chainer.functions.math.fix", "xp.fix(", "xp.trunc(", since="2.4")
_repair("chainer.links.activation.maxout", "array.shape = (", "array = array.reshape(", since="2.5")
_repair("chainer.links.activation.maxout", "array.shape = linear_out_size,", "", since="2.5")
if sys.version_info >= (3, 10):
    _repair("chainer.iterators.multiprocess_iterator", ".setDaemon(True)", ".daemon = True")

# The advice to install cuDNN cannot be followed: CuPy 14 has no binding for it.
_repair(
    "chainer.backends.cuda",
    "if (not cudnn_enabled and",
    "if (not cudnn_enabled and globals().get('_cupy_major', 0) < 14 and",
)

# CuPy 14 no longer brings the types of half precision into every kernel.
_repair(
    "chainermn.communicators._memory_utility",
    "r'''\n#include <cupy/carray.cuh>",
    "r'''#include <cuda_fp16.h>\n#include <cupy/carray.cuh>",
)
for _name in ("'_memcpy_gather',", "'_memcpy_scatter',"):
    _repair(
        "chainer.training.updaters.multiprocess_parallel_updater",
        _name,
        f"{_name} preamble=_shims.FLOAT16_HEADER,",
    )

# Without NCCL, which only this updater needs, CuPy would warn at every import of Chainer.
_repair(
    "chainer.training.updaters.multiprocess_parallel_updater",
    "    from cupy.cuda import nccl\n",
    "    nccl = _shims.import_nccl()\n",
)

# On any stack, the master of a multi-node iterator sends the other ranks its serializer, which
# fails if that holds an open file. They have their own, and need nothing from it.
_repair(
    "chainermn.iterators.multi_node_iterator",
    "serializer, root=self.rank_master)",
    "chainer.serializers.DictionarySerializer(), root=self.rank_master)",
)

# On any stack, the writers that save in the background read the weights while training goes on.
# The snapshot then silently mixes several iterations.
_WRITERS = "chainer.training.extensions.snapshot_writers"
_repair(
    _WRITERS,
    "create_worker(filename, outdir, target",
    "create_worker(filename, outdir, _shims.own(target)",
)
_repair(_WRITERS, "filename, outdir, target])", "filename, outdir, _shims.own(target)])")

# On any stack: iterators pass NumPy's integers, which this dataset takes for file names...
_repair(
    "chainer.datasets.image_dataset",
    "isinstance(i_or_filename, six.integer_types)",
    "isinstance(i_or_filename, (int, numpy.integer))",
)
# ...this iterator cannot be saved or loaded unless it shuffles...
_repair(
    "chainer.iterators.multiprocess_iterator",
    """        order = self._state.order.copy()
        try:
            serializer('order', order)""",
    """        order = None if self._state.order is None else self._state.order.copy()
        try:
            order is None or serializer('order', order)""",
)
# ...and HDF5 takes no text from NumPy, such as LogReport's. Chainer's classes also expect a
# KeyError for what a snapshot lacks, as it comes from an npz file.
_HDF5 = "chainer.serializers.hdf5"
_repair(_HDF5, "arr = _cpu._to_cpu(value)", "arr = _shims.encode_text(_cpu._to_cpu(value))")
_repair(_HDF5, "arr = numpy.asarray(value)", "arr = _shims.encode_text(numpy.asarray(value))")
_repair(
    _HDF5,
    "        if value is None:\n            return numpy.asarray(dataset)",
    "        if isinstance(value, str): return _shims.decode_text(dataset[()])\n"
    "        if value is None: return numpy.asarray(dataset)",
)
_repair(_HDF5, "raise ValueError('Inexistent group", "raise _shims.MissingGroup('Inexistent group")
_repair(
    _HDF5,
    """        name = self.group.name + '/' + key
        try:
""",
    """        if self.group is None: return self
        try:
""",
)
_repair(
    _HDF5,
    "group = self.group.require_group(name)",
    "group = self.group.require_group(self.group.name + '/' + key)",
)

# On any stack, a deconvolution fails in backward if its input needs no gradient.
_NEXT_LINES = """
            gW, = convolution_2d.Convolution2DGradW(
                self, W.shape,"""
_repair(
    "chainer.functions.connection.deconvolution_2d",
    "_set_cover_all(x, W)" + _NEXT_LINES,
    "_set_cover_all(x.shape, W.shape)" + _NEXT_LINES,
)

# On any stack, ProgressBar ignores the training_length that it is given.
_repair(
    "chainer.training.extensions.progress_bar",
    "self._pbar = _TrainerProgressBar()",
    "self._pbar = _TrainerProgressBar(); self._pbar.training_length = training_length and "
    "tuple(training_length)",
)

# The default converter first asks whether a batch is one of ours, which needs no restacking.
_repair(
    "chainer.dataset.convert",
    "\n\n    first_elem = batch[0]\n",
    "\n    if (ours := _shims.concat_ours(batch, device, padding)) is not NotImplemented:"
    " return ours"
    "\n    first_elem = batch[0]\n",
)

# Up to Chainer 6 an updater's device could be assigned, which ESPnet's does.
_repair(
    "chainer.training.updaters.standard_updater",
    "        return self._device\n\n",
    "        return self._device\n    device = device.setter(_shims.set_device)\n",
)

# protobuf 4 refuses the code that protoc 3.2 generated, but still reads the schema inside it.
_repair(
    "chainer.links.caffe.protobuf3.caffe_pb2",
    "DESCRIPTOR = _descriptor.FileDescriptor(",
    "DESCRIPTOR = _shims.build_messages(globals(),",
)
