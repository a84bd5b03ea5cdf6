"""Trainers beside other trainers, other versions and other programs."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from grpc import StatusCode
from harness import Server, save_model, wait_until
from torch import nn

import rondo

SGD = rondo.Optimizer(kind="sgd", learning_rate=0.1)
X, Y = torch.linspace(-1, 1, 24).reshape(4, 2, 3), torch.ones(4, 2, 5)


@contextmanager
def serve(folder, *flags, checkpoints=True):
    flags += ("--allow-training", "--allow-publishing")
    flags += (f"--checkpoints={folder}/checkpoints",) * checkpoints
    with (
        Server(folder / "models", "--devices=cpu", *flags) as server,
        rondo.Client(server.address) as client,
    ):
        client.address = server.address
        yield client


@pytest.fixture
def models(tmp_path):
    rondo.save(nn.GRU(3, 5), tmp_path / "models/m.safetensors")
    return tmp_path / "models"


@pytest.fixture
def client(models):
    with serve(models.parent) as connected:
        yield connected


@contextmanager
def refused(code, cause):
    with pytest.raises(rondo.RondoError, match=cause) as raised:
        yield
    assert raised.value.code == code


def trained(client):
    trainer = client.create_trainer("m", SGD)
    trainer.step(X, Y, loss="mse")
    return trainer


A, B = {"linear": "a"}, {"linear": "b"}
TANH = {"recurrent": {"activation": "tanh"}, "after": [A, B]}


@pytest.mark.parametrize(
    "change",
    [
        {"recurrent": {"activation": "relu"}},
        {"after": [B, A]},
        {"after": [A, {"activation": "relu"}, B]},
        {"after": [{"lastStep": True}, A, B]},
        {"before": [{"activation": "tanh"}]},
    ],
    ids=str,
)
def test_a_checkpoint_resumes_only_on_its_own_layers(models, client, change):
    def serve_anew(config):
        layers = {"rnn": nn.RNN(3, 5), "a": nn.Linear(5, 5), "b": nn.Linear(5, 5)}
        save_model(models, "m", nn.ModuleDict(layers), config)
        assert client.reload() == []

    serve_anew(TANH)
    trainer = trained(client)
    trainer.save_checkpoint("first")
    serve_anew(TANH | change)
    with refused(StatusCode.FAILED_PRECONDITION, 'its layers are "rnn_tanh, linear a.weight'):
        client.resume_trainer("m", "first")
    serve_anew(TANH | {"precision": "bf16"})
    resumed = client.resume_trainer("m", "first")
    assert resumed.step(X, Y, loss="mse").loss == trainer.step(X, Y, loss="mse").loss


@pytest.mark.parametrize(
    "change",
    [
        {"x": -X},
        {"targets": -Y},
        {"x": X.reshape(2, 4, 3), "targets": Y.reshape(2, 4, 5)},
        {"lengths": [4, 3]},
        {"h0": torch.ones(1, 2, 5)},
        {"batch_first": True},
        {"carry_state": True},
        {"learning_rate": 0},
    ],
    ids="+".join,
)
def test_a_steps_number_is_a_retry_only_with_the_same_data(client, change):
    step = {"x": X, "targets": Y, "loss": "mse"}
    trainer = client.create_trainer("m", SGD)
    (late,) = client.trainers()
    loss = trainer.step(**step).loss
    trainer.save_checkpoint("first")
    resumed = client.resume_trainer("m", "first")
    resumed.info.steps = 0
    for other in (late, resumed):
        with refused(StatusCode.FAILED_PRECONDITION, "step 1 with other data, so the next is 2"):
            other.step(**step | change)
        assert other.step(**step).loss == loss
        np.testing.assert_equal(other.weights(), trainer.weights())


def test_no_number_is_published_twice(models):
    with serve(models.parent) as client:
        trainer = trained(client)
        assert trainer.publish() == 2
        shutil.rmtree(models / "m/2")
        assert trainer.publish() == 3
        shutil.rmtree(models / "m")
        client.reload()
        assert trained(client).publish() == 4
        shutil.copytree(models / "m/4", models / "m/7")
        client.reload()
        shutil.rmtree(models / "m/7")
        assert trained(client).publish() == 8
        shutil.rmtree(models / "m/8")
    with serve(models.parent) as client:
        assert trained(client).publish() == 9


def test_a_publish_over_anothers_version_needs_force(models, client):
    first, second = trained(client), trained(client)
    assert [first.publish(), first.publish()] == [2, 3]
    with refused(StatusCode.FAILED_PRECONDITION, "began with version 1 .* added version 3.*force"):
        second.publish()
    assert client.model("m").version == 3
    assert sorted(path.name for path in models.glob("m/[!.]*")) == ["2", "3"]
    assert [second.publish(force=True), second.publish()] == [4, 5]
    with refused(StatusCode.FAILED_PRECONDITION, "added version 5"):
        first.publish()


@pytest.mark.parametrize(
    ("path", "cause"),
    [("m/2/model.safetensors", "added version 2"), ("m.safetensors", "replaced version 1")],
)
def test_a_version_counts_before_it_is_served(models, path, cause):
    with serve(models.parent, "--poll-seconds=0") as client:
        trainer = trained(client)
        rondo.save(nn.GRU(3, 5), models / path)
        with refused(StatusCode.FAILED_PRECONDITION, cause):
            trainer.publish()


def test_a_version_that_a_pin_would_hide_is_not_written(models, client):
    (models / "m").mkdir()
    (pin := models / "m/config.pbtxt").write_text("version_policy { specific { versions: 1 } }")
    trainer = trained(client)
    with refused(StatusCode.FAILED_PRECONDITION, "pins other versions than 2"):
        trainer.publish()
    pin.unlink()
    assert trainer.publish() == 2


def test_a_new_precision_is_no_new_version(models, client):
    trainer = trained(client)
    (models / "m.json").write_text(json.dumps({"precision": "bf16"}))
    assert trainer.publish() == 2


def test_a_resumed_trainer_knows_its_own_versions_from_anothers(client):
    trainer = trained(client)
    trainer.save_checkpoint("first")
    assert trainer.publish() == 2
    resumed, twin = (client.resume_trainer("m", "first") for _ in range(2))
    assert resumed.publish() == 3
    for late in (twin, client.resume_trainer("m", "first")):
        with refused(StatusCode.FAILED_PRECONDITION, "added version 3"):
            late.publish()


def test_of_trainers_that_publish_at_once_only_one_succeeds(models):
    with serve(models.parent) as one, serve(models.parent) as other, ThreadPoolExecutor(8) as pool:
        trainers = [trained(client) for client in [one, other] * 4]
        tries = [pool.submit(trainer.publish) for trainer in trainers]
        assert [own.result() for own in tries if not own.exception()] == [2]
        assert sum("added version 2" in str(own.exception()) for own in tries) == 7


def create_once_there_is_room(client, model="m"):
    def attempt():
        try:
            return client.create_trainer(model, SGD)
        except rondo.RondoError as error:
            if "wait until it has been idle" not in error.message:
                raise

    return wait_until(attempt)


def test_the_longest_idle_trainer_makes_room_and_leaves_a_checkpoint(models):
    with serve(models.parent, "--max-trainers=2", "--idle-seconds=0.01") as client:
        older, idlest = trained(client), trained(client)
        weights = idlest.weights()
        older.step(X, Y, loss="mse")
        with refused(StatusCode.NOT_FOUND, "no model"):
            create_once_there_is_room(client, "other")
        assert len(client.trainers()) == 2
        new = create_once_there_is_room(client)
        assert {own.info.id for own in client.trainers()} == {older.info.id, new.info.id}
        with pytest.raises(rondo.RondoError, match="made room for another") as raised:
            idlest.weights()
        new.delete()
        resumed = client.resume_trainer("m", re.search('checkpoint "(.*)"', str(raised.value))[1])
        assert resumed.steps == 1
        np.testing.assert_equal(resumed.weights(), weights)


@pytest.mark.parametrize(
    ("flags", "checkpoints", "remedy"),
    [
        ([], True, "idle for 300 s"),
        (["--idle-seconds=0"], True, "so delete it$"),
        (["--idle-seconds=0.01"], False, "--checkpoints"),
    ],
)
def test_an_idle_trainer_that_stays_is_named(models, flags, checkpoints, remedy):
    with serve(models.parent, "--max-trainers=1", *flags, checkpoints=checkpoints) as client:
        trainer = trained(client)
        with refused(StatusCode.RESOURCE_EXHAUSTED, f'{trainer.info.id} of model "m".*{remedy}'):
            client.create_trainer("m", SGD)
        assert trainer.step(X, Y, loss="mse").step == 2


def test_a_trainer_whose_checkpoint_fails_stays(models):
    with serve(models.parent, "--max-trainers=1", "--idle-seconds=0.01") as client:
        trainer = trained(client)
        (models.parent / "checkpoints").rmdir()
        (models.parent / "checkpoints").touch()
        with refused(StatusCode.RESOURCE_EXHAUSTED, f"{trainer.info.id}.*leaves no checkpoint"):
            create_once_there_is_room(client)
        assert trainer.step(X, Y, loss="mse").step == 2


def saving_server(models, *flags):
    checkpoints = f"--checkpoints={models.parent}/checkpoints"
    return Server(models, "--devices=cpu", "--allow-training", checkpoints, *flags)


def test_a_server_that_stops_leaves_a_checkpoint_of_each_trainer(models):
    with saving_server(models) as first:
        client = rondo.Client(first.address)
        trainers = [trained(client) for _ in range(3)]
        trainers[1].step(X, Y, loss="mse")
        trainers.pop().delete()
        before = [(own.steps, own.weights()) for own in trainers]
    assert len(list((models.parent / "checkpoints").iterdir())) == 2
    with saving_server(models, f"--listen={first.address}"), client:
        for trainer, (steps, weights) in zip(trainers, before, strict=True):
            name = f"stopped-{trainer.info.id.rpartition('/')[2]}"
            with refused(StatusCode.NOT_FOUND, f'resume the checkpoint "{name}"'):
                trainer.step(X, Y, loss="mse")
            resumed = client.resume_trainer("m", name)
            assert resumed.steps == steps
            np.testing.assert_equal(resumed.weights(), weights)


def test_a_trainer_that_leaves_no_checkpoint_at_the_stop_is_logged(models):
    with saving_server(models) as server, rondo.Client(server.address) as client:
        trainer = trained(client)
        (models.parent / "checkpoints").rmdir()
        (models.parent / "checkpoints").touch()
        server.terminate()
        assert f'{trainer.info.id} of model "m" leaves no checkpoint' in server.log


def test_idle_trainers_give_up_a_devices_memory(models):
    rondo.save(nn.GRU(3, 512), models / "m.safetensors")
    with serve(models.parent, "--max-device-bytes=48MiB", "--idle-seconds=0.01") as client:
        for _ in range(8):
            create_once_there_is_room(client)
        left = len(list((models.parent / "checkpoints").iterdir()))
        assert 0 < left == 8 - len(client.trainers())


def test_a_caller_has_its_own_limit(models):
    (tokens := models.parent / "tokens").write_text(f"a train {'a' * 16}\nb train {'b' * 16}\n")
    with serve(models.parent, "--max-caller-trainers=1", f"--tokens={tokens}") as anyone:
        a, b = (rondo.Client(anyone.address, token=name * 16) for name in "ab")
        trained(b)
        own = trained(a)
        with refused(StatusCode.RESOURCE_EXHAUSTED, f"--max-caller-trainers.*{own.info.id}"):
            trained(a)
        own.delete()
        trained(a)
