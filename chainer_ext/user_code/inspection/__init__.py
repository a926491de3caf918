"""Looks into users' objects: the structure of examples, copies, and what an object refers to."""

from chainer_ext.user_code.inspection import _nests as nests
from chainer_ext.user_code.inspection._copies import (
    IMMUTABLE,
    copy_array,
    is_tensor,
    owner_of,
    stack_copies,
)
from chainer_ext.user_code.inspection._digest import digest
from chainer_ext.user_code.inspection._nests import Layout
from chainer_ext.user_code.inspection._walk import (
    Found,
    Walk,
    attributes_of,
    find,
    is_in_library,
    is_part_of_dataset,
    is_plumbing,
    package_of,
)
