import pytest

from nnjit.compiler.cpu.roofline import Limits
from nnjit.measure.steps import StepTime

LIMITS = Limits(flops=100, integer_ops=400, cache_bandwidth=50, memory_bandwidth=10)


@pytest.mark.parametrize(
    ("label", "flops", "traffic", "cores", "bound"),
    [
        ("Conv", 80, 1, 1, ("arithmetic", 0.8)),
        ("Conv", 80, 1, 2, ("arithmetic", 0.4)),
        ("Conv int8", 80, 1, 1, ("arithmetic", 0.2)),
        ("add", 1, 9, 1, ("memory", 0.9)),
        ("add", 1, 25, 1, ("cache", 0.5)),
    ],
)
def test_what_limits_a_step_of_one_second(label, flops, traffic, cores, bound):
    assert StepTime(label, "cpu", (), 1.0, flops, traffic).bound(LIMITS, cores) == bound
