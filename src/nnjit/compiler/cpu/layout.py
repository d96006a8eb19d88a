"""The memory that Python, the walker and the workers share, as positions of 64-bit words.

Words that different threads write lie 16 apart: cores fetch cache lines in pairs.
"""

MOST_WORKERS = 255


class Status:
    """What a kernel returns, other than 0."""

    BAD_INDEX = 1
    ENDLESS = 2
    JUMP = 3


class Entry:
    """A row of the step table: the tasks from FIRST to END of one kernel."""

    FUNCTION = 0
    ARGUMENTS = 1
    FIRST = 2
    END = 3
    JUMP = 4
    """How many entries on the walker goes if the kernel asks it to."""
    STEP = 5
    """Its index in the program, which only Python reads."""
    SIZE = 6


class Base:
    """The addresses that a kernel's arguments count from."""

    ZERO = 0
    ARENA = 1
    TENSORS = 2
    """The inputs, and then the outputs."""


class Lane:
    """One thread's share of the current step."""

    TASKS = 0
    """The next task in the low half and the end in the high half. Whoever moves either inward owns a task."""
    ENTRY = 1
    RUN = 2
    SCRATCH = 3
    ASLEEP = 4
    LOCK = 5
    """Held at all times, except to wake the worker."""
    STOP = 6
    TAKEN = 8
    """Whether a run has this worker in its team."""
    SIZE = 16


class Run:
    TABLE = 0
    ENTRIES = 1
    BASES = 2
    SCRATCH = 3
    SCRATCH_EACH = 4
    HELPERS = 5
    """How many workers it would like."""
    POOL = 6
    PAUSE = 7
    """The nanoseconds after which the walker returns to Python."""
    TIMINGS = 8
    TEAM_SIZE = 9
    DONE = 16
    STATUS = 17
    OWN_LANE = 32
    TEAM = 48
    """The addresses of the team's lanes, the caller's first."""


class Pool:
    """The functions are CPython's and the C library's, and none needs the GIL."""

    WORKERS = 0
    CLOCK = 1
    CLOCK_WRITES = 2
    """Whether the clock stores its reading through its argument."""
    YIELD = 3
    ACQUIRE = 4
    RELEASE = 5
    LANES = 16
