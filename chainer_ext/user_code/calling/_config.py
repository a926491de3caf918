"""The trainer's ``chainer.config``, carried to user code that runs in another thread or process."""

from __future__ import annotations

from typing import NamedTuple

import chainer

from chainer_ext.user_code import randomness


def local_config() -> dict[str, object]:
    """What ``chainer.using_config`` has set in this thread."""
    return chainer.config._local.__dict__  # type: ignore[no-any-return]


class Config(NamedTuple):
    global_config: dict[str, object]
    local_config: dict[str, object]
    #: The class of NumPy's global bit generator.
    bit_generator: type

    @classmethod
    def current(cls) -> Config:
        kind = type(randomness.bit_generator())
        return cls(vars(chainer.global_config).copy(), local_config().copy(), kind)

    def equals(self, other: Config | None) -> bool:
        try:
            return self == other
        except Exception:  # Two different arrays, say, which have no truth value.
            return False

    def apply_to_thread(self) -> None:
        config = local_config()
        config.clear()
        config.update(self.local_config)

    def apply_to_process(self) -> None:
        self.apply_to_thread()
        vars(chainer.global_config).update(self.global_config)
        randomness.use_bit_generator(self.bit_generator)
