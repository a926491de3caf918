"""The MPI job that this process may be a rank of."""

from __future__ import annotations

from chainer_ext.user_code.randomness import mpi_world


def is_one_of_several() -> bool:
    world = mpi_world()
    return world is not None and bool(world.size > 1)


def end_job_on_error() -> None:
    """From now on an uncaught exception ends every rank. The others would wait for it for ever."""
    if is_one_of_several():
        from chainermn import global_except_hook

        if global_except_hook._orig_except_hook is None:  # It warns of a second call.
            global_except_hook.add_hook()
