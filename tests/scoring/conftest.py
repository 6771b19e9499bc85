import pytest
import sklearn.ensemble  # noqa: F401  Loads the OpenMP library, so that it can be limited.
from threadpoolctl import threadpool_limits


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """On small data and busy cores, the trees' threads spend their time waiting for each other."""
    with threadpool_limits(1, "openmp"):
        yield
