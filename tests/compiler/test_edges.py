from nnjit.compiler.edges import Link, route
from tests.runtime.support import Device

A, B, C = Device("a"), Device("b"), Device("c")
EXPORTER, IMPORTER = Device("exporter", exports=["handle"]), Device("importer", imports=["handle"])


def test_the_first_strategy_that_applies_wins():
    assert route([EXPORTER], [[IMPORTER, EXPORTER], [A, IMPORTER], [A, B]]).links == [
        Link("exporter", "direct"),
        Link("importer", "export", "handle"),
        Link("a", "copy"),
    ]


def test_the_home_gives_the_fewest_copies_over_all_readers():
    assert route([A, B], [[A, C], [B], [B], [C]]).home == "b"
    assert route([A, EXPORTER], [[A, IMPORTER], [IMPORTER]]).home == "exporter"


def test_readers_in_one_memory_count_as_one_copy():
    other = Device("other", imports=["handle"])
    assert route([A, EXPORTER], [[A], [A], [A], [IMPORTER], [other]]).home == "exporter"


def test_ties_go_to_direct_edges_and_then_to_the_producers_order():
    assert route([EXPORTER, A], [[IMPORTER, A]]).home == "a"
    assert [route(homes, [[A, B]]).home for homes in ([A, B], [B, A])] == ["a", "b"]


def test_a_copy_serves_all_who_can_share_it():
    assert {link.target for link in route([A], [[B, C], [C]]).links} == {"c"}


def test_a_result_that_is_kept_counts_as_a_reader():
    assert route([A, B], [], kept_in="b").home == "b"
    assert route([A], [[C, B]], kept_in="b").links == [Link("b", "copy")]
