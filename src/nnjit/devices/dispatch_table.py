"""The table that tells an image's native `dispatch` about the CUDA driver and a partition's kernels."""

from __future__ import annotations


class Action:
    """What `dispatch` does with each call. Each is also the word that holds its function of the driver."""

    LAUNCH = 0
    """Launch it on the stream that is the target."""
    ADD = 1
    """Add it to the graph that is the target, and note its node."""
    UPDATE = 2
    """Give its arguments to its node in the executable graph that is the target."""


class TableWord:
    ENCODE_TILED, ENCODE_WINDOWS = 3, 4
    FAULT = 5
    """The address at which kernels report a bad index."""
    ATTRIBUTES, ATTRIBUTE_COUNT = 6, 7
    """Of a launch."""
    BASES = 8
    """The address of each base's address, by the number of its word."""
    FAILED = 9
    """After a failure: the word of the function that failed."""
    KERNELS = 10
    """From here on, the address of each kernel's words."""


class KernelWord:
    FUNCTION, THREADS, SHARED_BYTES, MAP_COUNT, MAPS = range(5)


class MapWord:
    """A `TensorMap`. `BOX`, `STEPS` and `CORNERS` hold 32-bit integers, as the driver reads them."""

    TYPE, RANK, POINTER, IS_SLIDING = range(4)
    SHAPE, STRIDES, BOX, STEPS, CORNERS, SIZE = 4, 9, 13, 16, 19, 21
