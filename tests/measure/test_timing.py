import pytest

from nnjit.measure.timing import time_calls


@pytest.mark.timeout(60)
def test_ctrl_c_does_not_wait_for_the_other_callers():
    def interrupted(inputs):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        time_calls([interrupted, len], {}, seconds=90)
