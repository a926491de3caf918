"""How user code is called: what it sees of the generators, the epoch and Chainer's config."""

from chainer_ext.user_code.calling import _background as background
from chainer_ext.user_code.calling._config import Config
from chainer_ext.user_code.calling._gate import (
    Scope,
    call_user_code,
    current_epoch,
    current_rank,
    current_rng,
    in_epoch,
    in_loader_thread,
    in_worker,
    seed_once,
)
