"""The interface between an image's code and the program that runs it.

A run's whole state is one array of 64-bit *words*. It starts with the fields below. After them come the
scheduler's own fields, constants, sizes and base addresses, which the image's manifest refers to by number.
"""

from __future__ import annotations

MOST_THREADS = 256
OBJECT_HEADER_BYTES = 16
"""What the native `call` takes the start of every Python object to be. Elsewhere it is not used."""


class Word:
    """The fields at the start of a run's words."""

    ZERO = 0
    CODE = 1
    """The address at which the image's code is mapped."""
    THREADS = 2
    """The most threads that a step may use."""
    POOL = 3
    PAUSE = 4
    """The nanoseconds after which `run` returns `Status.PAUSED`."""
    TIMINGS = 5
    """0, or the address of four sums for each step: its first start, its duration, its flops and its bytes.
    """
    IS_PREPARED = 6
    STEP = 7
    """The step at which `run` has returned."""
    DETAILS = 8
    """Three words, whose meaning depends on the status."""
    RECORDED = 11
    """The words that describe the GPU kernels to launch next."""
    CHECK = 12
    """Which check of guards on data came last."""
    STARTED = 13
    """Unless it is 0, `run` replaces it with the clock's reading as a run starts."""
    MESSAGE = 14
    """The address of the text with which a native plug-in has failed."""
    END = 16


class Slot:
    """The words of a buffer that can grow, from its base address on."""

    ADDRESS = 0
    CAPACITY = 1
    NUMBER = 2
    """Tells which buffer it is, since a loop swaps whole slots."""
    SIZE = 3


NO_CATEGORY = -1
"""In place of an axis's size: the bad index is the handle of a string that the model does not know."""


class Status:
    """What `prepare` and `run` return. A run can be resumed after those up to `THREADS`."""

    DONE = 0
    PAUSED = 1
    HOST = 2
    """The caller must perform the step."""
    MEMORY = 3
    """A buffer must grow. The details are its slot, the bytes needed, and the bytes to keep."""
    THREADS = 4
    """The pool needs the number of workers in the first detail."""
    GUARD = 5
    """The image was compiled under an assumption that these inputs break."""
    BAD_INDEX = 6
    """The details are the number of the step's gather, the index, and the size of the axis."""
    BAD_SIZE = 7
    """A size is too large to compute with."""
    PLUGIN_FAILED = 8


class PoolWord:
    """The fields of a thread pool. None of its functions needs the GIL."""

    WORKERS = 0
    REQUESTED = 1
    """The workers that have been asked for, of which the system may have refused some."""
    CLOCK = 2
    CLOCK_WRITES = 3
    """Whether the clock stores its nanoseconds through its argument, rather than returning them."""
    YIELD = 4
    ACQUIRE = 5
    RELEASE = 6
    QUEUES = 16
    """Each worker's queue, `QUEUE_SIZE` words long. Its first word is a held lock, on which it sleeps."""
    QUEUE_SIZE = 16


class CallWord:
    """The table from which the native `call` learns about CPython, NumPy and a model's ports."""

    METHOD = 0
    """A `PyMethodDef`, of four words."""
    WORDS = 4
    CONTEXT = 5
    RESUME = 6
    """The Python function that serves a run's statuses. It takes the context, the arrays and the status,
    and returns `None` if a guard fails."""
    COUNTER = 7
    """The address of a word that counts successful runs."""
    LARGEST_OUTPUT = 8
    INPUTS = 9
    """The ports that the caller feeds."""
    SOURCES = 10
    """The ports that are read: the inputs, then the variables."""
    RESULTS = 11
    """The end of the ports that are returned. The variables' new contents follow."""
    ALL = 12
    NONE, NDARRAY, DICT, LIST, TUPLE = range(13, 18)
    FUNCTIONS = 18
    """The addresses of `PYTHON_FUNCTIONS`, and then of `NUMPY_FUNCTIONS`."""
    TAKE_OUTPUT = 38
    """The Python function that makes an output larger than `LARGEST_OUTPUT`. It takes the context and the
    port's number, and returns `None` if it cannot. A late output is asked for after the run, and comes
    filled."""
    DEFAULTS = 39
    """What is bound to each port, unless the call says otherwise."""
    PORTS = 40


class PortWord:
    """One input or output in the table of `CallWord`."""

    NAME = 0
    DTYPE = 1
    BASE = 2
    OFFSET = 3
    NBYTES = 4
    IS_LATE = 5
    """Whether data decides its size, so that the run leaves it in a buffer."""
    RANK = 6
    AXES = 7
    """The number of each size's word; negated for a dynamic dimension of an input."""
    SIZE = 40


PYTHON_FUNCTIONS = (
    "Py_IncRef", "Py_DecRef", "PyDict_New", "PyDict_Size", "PyDict_GetItem", "PyDict_SetItem", "PyList_Size",
    "PyList_GetItem", "PyTuple_New", "PyTuple_Size", "PyTuple_GetItem", "PyTuple_SetItem",
    "PyLong_FromLongLong", "PyObject_Vectorcall", "PyEval_SaveThread", "PyEval_RestoreThread",
)  # fmt: skip
NUMPY_FUNCTIONS = {"PyArray_NewFromDescr": 94, "PyArray_EquivTypes": 182}
"""With their places in NumPy's table of its C API."""
