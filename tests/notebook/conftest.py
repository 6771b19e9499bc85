import pytest

from tests.notebook.kaggle_machine import make_siim


@pytest.fixture(scope="session")
def siim(tmp_path_factory):
    return make_siim(tmp_path_factory.mktemp("siim"))


@pytest.fixture
def root(tmp_path, monkeypatch):
    """This process as a Kaggle notebook with nothing attached."""
    root = tmp_path / "kaggle"
    (root / "input").mkdir(parents=True)
    (root / "working").mkdir()
    monkeypatch.setenv("KITLIB_KAGGLE_ROOT", str(root))
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    monkeypatch.chdir(root / "working")
    monkeypatch.setattr("kitlib.notebook.places.scratch", lambda: tmp_path / "scratch")
    return root


@pytest.fixture
def small_demo(monkeypatch):
    import kitlib as kit

    def demo_data(out):
        return kit.demo_data(out, rows=60, test_rows=9, size=16)

    monkeypatch.setattr("kitlib.notebook.data_choice.demo_data", demo_data)
