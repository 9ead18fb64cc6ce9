import csv
import json
import signal
from pathlib import Path

import pytest
from lightning_fabric.loggers import CSVLogger, TensorBoardLogger
from support import TINY, TINY_FLAGS, run_command
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import relvqa
from relvqa.training.signals import Interrupted
from relvqa.utils.errors import InputError

QUICK = TINY | {"model": "butd", "batch_size": 120}

LOGGER_SOURCE = """
import json
from pathlib import Path

Path("imported").touch()

class FileLogger:
    def __init__(self, file, token=None):
        self.file = Path(file)
        self.write_entry("token", token)

    def write_entry(self, *entry):
        with self.file.open("a") as lines:
            print(json.dumps(entry), file=lines)

    def log_hyperparams(self, params):
        self.write_entry("settings", params)

    def log_metrics(self, metrics, step=None):
        self.write_entry("metrics", metrics | {"step": step})

    def save(self):
        pass

    def finalize(self, status):
        self.write_entry("end", status)
"""


def create_logger_class():
    namespace = {}
    exec(LOGGER_SOURCE, namespace)
    return namespace["FileLogger"]


def read_entries(file, kind):
    return [value for name, value in map(json.loads, Path(file).read_text().splitlines()) if name == kind]


def read_metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def test_fabrics_loggers_receive_the_metrics(demo, capsys):
    loggers = [CSVLogger("logs", "csv"), TensorBoardLogger("logs", "board")]
    accuracy = relvqa.train(data=demo, out="run", logger=loggers, **QUICK)["scores"]["val"]["accuracy"]
    *rows, final = csv.DictReader(Path("logs/csv/version_0/metrics.csv").read_text().splitlines())
    assert [float(row["loss"]) for row in rows] == [row["loss"] for row in read_metrics("run")]
    assert float(final["final/val/accuracy"]) == accuracy
    events = EventAccumulator("logs/board/version_0").Reload()
    assert events.Scalars("final/val/accuracy")[0].value == pytest.approx(accuracy)
    assert b"butd" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    assert "Warning: CSVLogger" not in capsys.readouterr().err


def test_a_config_names_loggers_and_the_run_keeps_neither_their_code_nor_their_secrets(demo, capsys):
    Path("file_logger.py").write_text(LOGGER_SOURCE)
    Path("c.yaml").write_text(
        "logger:\n- CSVLogger\n- class_path: file_logger.py\n  init_args: {file: '{run}/file_logger', token: hunter2}\n"
    )
    result = run_command(capsys, "train", "--config", "c.yaml", "--data", demo, "--out", "run", *TINY_FLAGS)
    [settings] = read_entries("run/file_logger", "settings")
    assert (settings["model"], settings["epochs"], settings["options"]["channels"]) == ("regat", 2, 16)
    assert settings["lr"] == json.loads(Path("run/run.json").read_text())["recipe"]["lr"]
    *rows, final = read_entries("run/file_logger", "metrics")
    assert rows == read_metrics("run") and final["final/val/accuracy"] == result["scores"]["val"]["accuracy"]
    assert read_entries("run/file_logger", "end") == ["success"] and read_entries("run/file_logger", "token") == [
        "hunter2"
    ]
    assert Path("run/lightning_logs/version_0/metrics.csv").exists()

    assert "hunter2" not in json.dumps([settings, result])
    files_with_token = [path for path in Path("run").rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert files_with_token == [Path("run/file_logger")]


def test_a_resumed_run_takes_its_loggers_from_the_command_alone(demo, capsys):
    class Stopping(create_logger_class()):
        def save(self):
            signal.raise_signal(signal.SIGTERM)

    settings = QUICK | {"data": demo, "out": "run", "epochs": 3, "resume": True}
    for _ in range(2):
        with pytest.raises(Interrupted):
            relvqa.train(logger=Stopping("file_logger"), **settings)
    assert read_entries("file_logger", "end") == ["aborted"] * 2 and read_entries(
        "file_logger", "metrics"
    ) == read_metrics("run")

    Path("file_logger.py").write_text(LOGGER_SOURCE)
    Path("imported").unlink()
    record = json.loads(Path("run/run.json").read_text())
    record["config"]["logger"] = [{"class_path": "file_logger.py", "init_args": {"file": "planted"}}]
    Path("run/run.json").write_text(json.dumps(record))
    relvqa.train(out="run", resume=True)
    relvqa.load("run")
    assert not Path("imported").exists()
    assert "was logging to Stopping" in capsys.readouterr().err


def test_a_broken_logger_does_not_end_the_run_and_a_broken_run_tells_its_logger(demo, capsys):
    class Offline(create_logger_class()):
        def log_metrics(self, metrics, step=None):
            raise ConnectionError("no route")

    relvqa.train(data=demo, out="run", logger=[Offline("a"), create_logger_class()("b")], **QUICK)
    assert capsys.readouterr().err.count("Offline.log_metrics failed") == 1
    assert read_entries("b", "metrics")[:-1] == read_metrics("run")
    with pytest.raises(InputError, match="finite"):
        relvqa.train(data=demo, out="diverged", logger=create_logger_class()("c"), lr=1e30, **QUICK)
    assert read_entries("c", "end") == ["failed"]


@pytest.mark.parametrize(
    ("logger", "message"),
    [
        ("wandb", "unknown logger 'wandb'"),
        ("pathlib.Path", "Path is not a logger"),
        ("lightning_fabric.loggers.Logger", "does not define log_hyperparams"),
        ({"class_path": "CSVLogger", "init_args": {"token": "hunter2"}}, "unexpected keyword argument 'token'"),
        ({"class_path": "CSVLogger", "name": "x"}, "unknown key of --logger: 'name'"),
        ({"init_args": {}}, "needs the logger's name"),
        ({"class_path": CSVLogger("logs"), "init_args": {"name": "x"}}, "is an instance"),
    ],
)
def test_a_wrong_logger_is_refused_before_a_run_exists(demo, logger, message):
    with pytest.raises(InputError, match=message) as error:
        relvqa.train(data=demo, out="run", logger=logger, **QUICK)
    assert not Path("run").exists() and "hunter2" not in str(error.value)
