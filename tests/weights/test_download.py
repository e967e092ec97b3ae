import fcntl
from collections import namedtuple

import pytest
from huggingface_hub import constants

from fsdpqlora import Config, UserError
from fsdpqlora.weights import download
from fsdpqlora.weights.locate import ModelFiles
from tests.support import commands, hub


@pytest.fixture
def downloaded(llama, tmp_path):
    with hub.serve(llama) as (address, names), hub.client_of(address, tmp_path / "cache"):
        yield names


def weights_among(names):
    return sorted(name for name in names if name.endswith(".safetensors"))


def test_a_full_disk_is_refused_before_any_weight_is_fetched(downloaded, monkeypatch):
    files = ModelFiles.locate(Config(model_name="org/toy"))
    monkeypatch.setattr(download.shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(download.SPARE_BYTES + 9))
    with pytest.raises(UserError, match="HF_HOME"):
        files.check_room()
    assert not weights_among(downloaded)


def test_files_that_another_commit_brought_need_no_room(downloaded, monkeypatch):
    ModelFiles.locate(Config(model_name="org/toy")).fetch_weights()
    downloaded.clear()
    monkeypatch.setattr(download.shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(2**20))
    files = ModelFiles.locate(Config(model_name="org/toy", revision="v2"))
    files.check_room()
    assert all(path.exists() for path in files.fetch_weights())
    assert not weights_among(downloaded)


def test_a_stopped_download_resumes_with_the_missing_files_and_clears_its_parts(downloaded):
    files = ModelFiles.locate(Config(model_name="org/toy"))
    last = files.fetch_weights()[-1]
    content, blob = last.read_bytes(), last.resolve()
    last.unlink()
    abandoned, live = blob.rename(f"{blob}.1234.incomplete"), blob.with_name("other.5678.incomplete")
    live.touch()
    downloaded.clear()
    with (blob.parents[2] / ".locks" / blob.parents[1].name / "other.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        files.check_room()
    assert (abandoned.exists(), live.exists()) == (False, True)
    assert files.fetch_weights()[-1].read_bytes() == content
    assert downloaded == [last.name]


@pytest.mark.slow
def test_a_run_that_cannot_fit_is_refused_before_the_download(downloaded, rows_file, tmp_path):
    flags = commands.as_flags(model_name="org/toy", dataset=rows_file, host_memory=0.5, output_dir=tmp_path / "out")
    environment = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    commands.assert_refused(commands.run([*commands.TRAIN, *flags], **environment), "does not fit")
    assert "config.json" in downloaded
    assert not weights_among(downloaded)


@pytest.mark.parametrize("status", [429, 503])
def test_a_listing_that_fails_is_a_failed_download(llama, tmp_path, monkeypatch, status):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's tries
    with (
        hub.serve(llama, {"/tree/": status}) as (address, _),
        hub.client_of(address, tmp_path),
        pytest.raises(UserError, match=f"could not be downloaded .{status}"),
    ):
        ModelFiles.locate(Config(model_name="org/toy"))


def test_a_token_without_the_right_gets_the_servers_message(llama, tmp_path):
    with (
        hub.serve(llama, {"/resolve/": 403}) as (address, _),
        hub.client_of(address, tmp_path),
        pytest.raises(UserError, match="403: Enable access to gated repositories") as error,
    ):
        ModelFiles.locate(Config(model_name="org/toy"))
    assert "disk" not in str(error.value)
