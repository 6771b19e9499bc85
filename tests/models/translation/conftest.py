import pytest


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    """The folder of translations, which starts empty."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_HOME", str(home := tmp_path_factory.mktemp("keras")))
        yield home / "translations"
