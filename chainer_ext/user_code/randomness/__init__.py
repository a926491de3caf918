"""All that reads, seeds or restores a random generator."""

from chainer_ext.user_code.randomness import _libraries as libraries
from chainer_ext.user_code.randomness._globals import (
    NUMPY_GLOBAL,
    PYTHON_GLOBAL,
    SavedGlobals,
    bit_generator,
    globals_kept,
    seed_globals,
    use_bit_generator,
)
from chainer_ext.user_code.randomness._held import (
    HeldGenerators,
    generator_like,
    is_cupys,
    is_generator,
    set_state,
    state_as_text,
)
from chainer_ext.user_code.randomness._keys import (
    bits,
    mpi_world,
    number,
    process_rank,
    resolve_seed,
)
from chainer_ext.user_code.randomness._stored import (
    SavedGenerator,
    load_globals,
    reseed_cupy,
    save_globals,
)
