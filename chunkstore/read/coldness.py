"""Tells whether reads are reaching the disk, which is when it pays to ask for their bytes ahead."""

from __future__ import annotations

import sys

_QUIET_LOOKS = 4
"""After this many looks with no disk read between them, the data is taken to be in memory."""

if sys.platform == "win32":

    def disk_reads() -> int:
        return 0

else:
    import resource

    def disk_reads() -> int:
        """A count that grows whenever this process reads from a disk, by a call or by a page fault."""
        usage = resource.getrusage(resource.RUSAGE_SELF)
        return usage.ru_inblock + usage.ru_majflt


class Coldness:
    """Nothing reports that the kernel has evicted a page, so this watches the process's own disk reads.

    It starts cold. A wrong answer costs time, and nothing else.
    """

    def __init__(self) -> None:
        self._reads = disk_reads()
        self._quiet_looks = 0
        self.is_cold = True

    def look(self) -> bool:
        """Update `is_cold`, and return it. Ask for one sample first, so that there is something to see."""
        reads = disk_reads()
        if reads == self._reads:
            self._quiet_looks += 1
        else:
            self._quiet_looks = 0
        self._reads = reads
        self.is_cold = self._quiet_looks < _QUIET_LOOKS
        return self.is_cold
