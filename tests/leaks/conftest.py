import gc

import pytest
import torch._dynamo  # noqa: F401  or the first watch would import it, after the freeze


@pytest.fixture(scope="module")
def small_heap():
    """Hide the test process's million objects once, so that each watch need not collect them."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()
