import pytest

from tests.operator_page import PAGE, page, release


def test_the_operator_page_is_current():
    written = PAGE.read_text("utf-8")
    if f"onnx {release()}." not in written:
        pytest.skip("the page describes another release of onnx")
    assert written == page(), "run: python -m tests.operator_page"
