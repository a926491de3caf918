"""Small additions to Chainer's serializer protocol."""

from __future__ import annotations

from typing import Any

import chainer


def is_loading(serializer: Any) -> bool:
    return isinstance(serializer, chainer.Deserializer)


def optional(serializer: Any, key: str, value: Any, missing: Any) -> Any:
    """Saves or loads `value`; gives `missing` if the snapshot has no such key."""
    try:
        return serializer(key, value)
    except KeyError:
        return missing
