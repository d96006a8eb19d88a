import numpy as np

from nnjit.runtime.memory import address_of


def test_address_of_agrees_with_numpy():
    base = np.arange(24.0).reshape(4, 6)
    for array in (
        base,
        base[1:, 2:],
        base[::-1],
        base[0, 0, ...],
        base[:0],
        np.frombuffer(b"abcd", np.uint8),
    ):
        assert address_of(array) == array.ctypes.data
