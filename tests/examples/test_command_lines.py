import pytest

import resnet_cifar.train as resnet_cifar
import stacked_xlmr.train as stacked_xlmr


@pytest.mark.parametrize(
    ("example", "reason"),
    [
        (resnet_cifar, "{}: no such folder; give digits, cifar10 or a folder"),
        (stacked_xlmr, "cannot read {}: there is no such file or folder."),
    ],
)
def test_missing_data_ends_with_one_line(tmp_path, example, reason):
    with pytest.raises(SystemExit) as stop:
        example.main(["--device", "cpu", "--data", str(tmp_path / "missing")])
    assert stop.value.code == f"error: {reason.format(tmp_path / 'missing')}"


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--device", "tpu0", "expected a device such as xla, xla:1 or cpu, got 'tpu0'"),
        ("--epochs", "0", "expected at least 1, got 0"),
        ("--lr", "nan", "expected a number above 0, got nan"),
    ],
)
def test_bad_flags(capsys, flag, value, message):
    with pytest.raises(SystemExit):
        resnet_cifar.main([flag, value])
    assert f"argument {flag}: {message}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "message"), [("--output", "is a folder"), ("--model", "as an XLM-R encoder")]
)
def test_an_empty_folder_is_refused_before_training(tmp_path, flag, message):
    (tmp_path / "empty").mkdir()
    data = tmp_path / "texts.csv"
    data.write_text("text,label\n" + "a,x\nb,y\n" * 2)
    folders = ["--model", str(tmp_path / "empty"), flag, str(tmp_path / "empty")]
    with pytest.raises(SystemExit, match=message):
        stacked_xlmr.main(["--device", "cpu", "--data", str(data), *folders])
