"""Small additions to Chainer's serializer protocol."""

from __future__ import annotations

import chainer

from chainer_ext.core._types import Serializer, T


def is_loading(serializer: Serializer) -> bool:
    return isinstance(serializer, chainer.Deserializer)


def optional(serializer: Serializer, key: str, value: T, missing: T) -> T:
    """Saves or loads `value`; gives `missing` if the snapshot has no such key."""
    try:
        return serializer(key, value)
    except KeyError:
        return missing
