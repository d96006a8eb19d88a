from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

from nnjit.lazy import cached_property


def test_two_instances_compute_at_the_same_time_and_once():
    both_inside = Barrier(2, timeout=60)

    class Lazy:
        @cached_property
        def place(self):
            return both_inside.wait()

    instances = [Lazy(), Lazy()]
    with ThreadPoolExecutor(2) as pool:
        places = list(pool.map(lambda instance: instance.place, instances))
    assert sorted(places) == [0, 1]
    assert [instance.place for instance in instances] == places
