import argparse
import os

import pytest

from activator.local import serve
from activator.local.settings import ServeSettings
from activator.local.state import ServiceRecord, StateFolder, open_state
from queueproxy.settings import SettingError

RECORD = ServiceRecord(namespace="default", name="a", revision="a-1", replicas=2, phase="Running")


def settings(*words):
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    return ServeSettings({}, parser.parse_args(words, argparse.Namespace(command=["true"])))


def revision(*words):
    return settings(*words).service(["true"]).revision


@pytest.mark.parametrize(
    ("text", "action"),
    [
        ("/up?x=1", "httpGet /up on port 0"),
        ("tcp", "tcpSocket on port 0"),
        ("grpc:cache", "grpc on port 0"),
        ("exec:'my check' -q", "exec my check"),
        ('{"tcpSocket": {"port": 5432}}', "tcpSocket on port 5432"),
    ],
)
def test_a_probe_flag_takes_every_kind_and_the_startup_budget(text, action):
    [container] = revision("--startup-probe", text, "--startup-budget", "900").containers
    assert (str(container.startup.action), container.startup.budget) == (action, 900)


def test_nothing_undercuts_the_startup_budget():
    assert revision("--startup-budget", "900").progress_deadline == 900
    assert revision("--startup-budget", "900", "--startup-probe", "tcp").progress_deadline > 900


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["--startup-probe", "healthz"], "must be /PATH"),
        (["--startup-probe", "{oops"], "not valid JSON"),
        (["--liveness-probe", '{"tcpSocket": {}, "period": 1}'], "no field 'period'"),
        (["--readiness-probe", "exec:"], "list of words"),
        (["--startup-probe", '{"grpc": {}, "periodSeconds": 1}', "--startup-budget", "9"], "keep"),
        (["--min-scale", "3", "--max-scale", "2"], "at least --min-scale"),
        (["--name", "My App"], "lower-case"),
        (["--concurrency", "1", "app.yaml"], "set it in the file"),
    ],
)
def test_a_bad_flag_is_refused(words, problem):
    with pytest.raises(SettingError, match=problem):
        revision(*words)


def reopened(path):
    folder = StateFolder(path)
    folder.close()
    return folder.found


def test_a_write_that_fails_leaves_the_last_record_whole(tmp_path, monkeypatch, caplog):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    folder = StateFolder(tmp_path)
    folder.write([RECORD])
    monkeypatch.setattr(os, "fsync", full_disk)
    folder.write([])
    folder.close()
    assert "No space left" in caplog.text
    assert reopened(tmp_path) == [RECORD]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "is damaged"),
        (b'{"version": 1, "services": [{"na', "is damaged"),
        (b"\xff\0", "is damaged"),
        (b'{"version": 2, "services": []}', "is of a version"),
    ],
)
def test_a_record_that_cannot_be_read_is_set_aside(tmp_path, caplog, content, problem):
    (tmp_path / "state.json").write_bytes(content)
    assert reopened(tmp_path) == []
    [kept] = tmp_path.iterdir()
    assert kept.read_bytes() == content
    assert problem in caplog.text
    assert kept.name in caplog.text


def test_unrelated_runs_have_their_own_default_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    runs = [["a.yaml"], ["b.yaml"], ["a.yaml", "--port", "1"], [], ["--name", "other"]]
    folders = [open_state(settings(*words)) for words in runs]
    assert all(folders)
    assert open_state(settings("./a.yaml")) is None
    for folder in folders:
        folder.close()


def test_an_unusable_home_stops_only_a_run_that_needs_its_record(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    assert open_state(settings()) is None
    assert "going on without saved state" in caplog.text
    for words in (["--shutdown-policy", "LeaveRunning"], ["--state-dir", str(tmp_path / "file")]):
        with pytest.raises(SettingError, match="--state-dir"):
            open_state(settings(*words))
