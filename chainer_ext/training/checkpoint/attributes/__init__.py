"""Saves and restores what a run changes in the attributes of the user's own objects.

A *holder* is an object whose attributes count: the updater, an extension, a trigger, a link, a
training dataset, or a value in ``extra``. A resumed script builds each holder anew, so a checkpoint
needs only what the run has changed in it. That way an edit to the script counts, and a validation
set that nobody touches is never written.

::

    when the run begins      _baseline   notes what the holder refers to, and digests its arrays
    at a save                _baseline   lists the changes
                             _writer     turns them into JSON and arrays, or finds that it cannot
    on a resume              _reader     checks them against the new holder, and builds what is new
                             _holder     only then writes to the holder, which can no longer fail

`_plain` says what can be saved at all. A *node* is a plain value that can be changed in place, such
as a list, an array or an object. Each is named by its *path* from the holder, as in ``pool/items``.
What the run has changed in place is restored in place, since the script may refer to it elsewhere.

Half a state is worse than none: a count without its sum gives a wrong mean. So a holder with one
change that cannot be saved starts afresh as a whole, as under Chainer's snapshot. If that change is
a swap, as of a function or a dataset, a flag in any other holder may say that it has been made.
Then `_run` saves no holder but those in ``extra``, so that the resumed run makes the swap again.
"""

from chainer_ext.training.checkpoint.attributes._holder import Declared, Holder, Watch, declare
from chainer_ext.training.checkpoint.attributes._older_formats import restore_older
from chainer_ext.training.checkpoint.attributes._run import RunAttributes
