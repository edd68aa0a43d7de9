"""The private names in the first release's pickles of datasets and views. Only pickle imports this."""

import sys

from chunkstore.api.dataset import Dataset
from chunkstore.api.fields import FieldInfo, FieldReader, Location
from chunkstore.api.opening import VersionInfo
from chunkstore.read.selection import Selection as View
from chunkstore.read.snapshot import _restore

__all__ = ["Dataset", "FieldInfo", "FieldReader", "Location", "VersionInfo", "View", "_restore"]

# Python imports a module's parents first, and then looks whether they have brought it along.
for _name in ("dataset", "fields", "opening", "reading", "reading.snapshot", "reading.views"):
    sys.modules[f"{__name__}.{_name}"] = sys.modules[__name__]
