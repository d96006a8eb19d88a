import numpy as np

from nnjit.compiler.ops.philox import philox


def test_philox_gives_the_published_answer():
    """The first known-answer vector of Random123."""
    (words,) = philox(np.zeros((1, 4), np.uint64), (0, 0)).tolist()
    assert words == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
