"""Saves and restores a list of named things, keeps their folder, and checks the resume.

It knows no Trainer. An adapter makes the list, an `Inventory`, and drives a `Keeper`.
"""

from chainer_ext.state._declared import as_serializable
from chainer_ext.state._inventory import Inventory, Root
from chainer_ext.state._keeper import Keeper, Reasons
from chainer_ext.state._refusals import Permissions
from chainer_ext.state._weights import load_weights
