import pytest

import nnjit


@pytest.fixture(params=[["reference"], None], ids=["reference", "default"])
def load(request):
    """Loads a writer's model, once on the reference backend and once on the default ones."""
    with nnjit.Runtime() as runtime:
        yield lambda writer, **options: runtime.load(writer.to_bytes(), request.param, 1, **options)
