import pytest

from kitlib import __main__ as command
from kitlib.runs import selfcheck


@pytest.mark.slow
@pytest.mark.program
def test_the_check_passes_on_two_replicas_and_reports_a_fault_without_secrets(simulate, monkeypatch, capsys):
    simulate(2)
    monkeypatch.setitem(selfcheck._CHIPS, "cpu", selfcheck.TARGETS["v5e-1"])
    with pytest.raises(SystemExit, match="False"):
        command.main(["check", "--backbone", "tiny"])
    report = capsys.readouterr().out.partition("Paste this")[2]
    assert (
        report.count("\nok: ") == 4
        and "// 16 = 8 steps an epoch; the optimizer counted [8, 16, 24]" in report
    )
    assert "REPLICAS = 2" in report and "of the estimate" in report and " /" not in report.replace(" //", "")

    def fail(*_):
        raise OSError("cannot open '/home/someone/x' with the key 0123456789abcdef")

    monkeypatch.setenv("KAGGLE_KEY", "0123456789abcdef")
    monkeypatch.setattr(selfcheck, "diagnose", fail)
    monkeypatch.setattr(selfcheck, "steps_per_epoch", lambda rows, batch_size, replicas: rows)
    passed, report = selfcheck.check()
    assert not passed and "FAILED: step arithmetic" in report
    assert "FAILED: speed: OSError: cannot open '<path>' with the key <hidden>" in report
