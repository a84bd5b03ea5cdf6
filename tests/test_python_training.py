"""Trainers through the Python client, against the same training in PyTorch."""

import asyncio
import copy
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from front import Front
from grpc import StatusCode
from harness import Server, assert_close, save_model
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import rondo

ADAM = rondo.Optimizer(kind="adam", learning_rate=0.01)
# Our settings, and PyTorch's optimiser with the same.
OPTIMISERS = {
    "sgd": (
        {"learning_rate": 0.5, "momentum": 0.9, "weight_decay": 1e-3},
        partial(torch.optim.SGD, lr=0.5, momentum=0.9, weight_decay=1e-3),
    ),
    "adam": (
        {"learning_rate": 0.01, "beta2": 0.99, "weight_decay": 1e-3},
        partial(torch.optim.Adam, lr=0.01, betas=(0.9, 0.99), weight_decay=1e-3),
    ),
    "adamw": (
        {"learning_rate": 0.01, "weight_decay": 0.5},
        partial(torch.optim.AdamW, lr=0.01, weight_decay=0.5),
    ),
}


class Characters(nn.Module):
    def __init__(self, hidden=48):
        super().__init__()
        self.emb = nn.Embedding(128, 16)
        self.lstm, self.fc = nn.LSTM(16, hidden, 2), nn.Linear(hidden, 128)

    def forward(self, ids, state=None):
        y, state = self.lstm(self.emb(ids), state)
        return self.fc(y), state


def serve(folder, device, *flags):
    (folder / "checkpoints").mkdir(exist_ok=True)
    training = ["--allow-training", "--allow-publishing", f"--checkpoints={folder}/checkpoints"]
    return Server(folder / "models", f"--devices={device}", *training, *flags)


def save_characters(folder, name="characters", **options):
    torch.manual_seed(1)
    module = Characters(**options)
    rondo.save(module, folder / f"models/{name}/1/model.safetensors")
    return module


@pytest.fixture(scope="module")
def setting(device, tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    module = save_characters(folder)
    save_characters(folder, "published")
    with serve(folder, device) as running:
        running.folder = folder / "models"
        yield running, module


@pytest.fixture
def client(setting):
    with rondo.Client(setting[0].address) as connected:
        yield connected


@pytest.fixture
def module(setting):
    return copy.deepcopy(setting[1])


@pytest.fixture(scope="module")
def shakespeare(data):
    """50 pairs of x and targets [32 steps, 8 rows], each of which goes on from the one before."""
    text = torch.tensor(list((data / "tinyshakespeare.txt").read_bytes()[:160_000]))
    windows = text.view(8, -1).T.unfold(0, 33, 32)[:50].transpose(1, 2)
    return [(window[:-1], window[1:]) for window in windows]


def random_batch():
    return torch.randint(128, (2, 6, 3)).unbind()


def step(trainer, batch, **options):
    return trainer.step(*batch, loss="cross_entropy", **options)


def changes(weights, start):
    return {name: torch.as_tensor(weights[name]) - weight for name, weight in start.items()}


@pytest.mark.parametrize("kind", OPTIMISERS)
def test_fifty_steps_follow_pytorchs_losses(client, module, shakespeare, device, kind):
    settings, make = OPTIMISERS[kind]
    optimiser, state, norms = make(module.parameters()), None, []
    with client.create_trainer(
        "characters", rondo.Optimizer(kind=kind, clip_norm=0.4, **settings)
    ) as trainer:
        assert trainer.info.device.startswith(device)
        for number, (x, targets) in enumerate(shakespeare, 1):
            optimiser.zero_grad()
            y, state = module(x, state and tuple(part.detach() for part in state))
            loss = cross_entropy(y.flatten(0, 1), targets.flatten())
            loss.backward()
            norms.append(nn.utils.clip_grad_norm_(module.parameters(), 0.4).item())
            optimiser.step()
            reply = step(trainer, (x, targets), carry_state=True)
            assert (reply.step, reply.skipped) == (number, False)
            assert reply.loss == pytest.approx(loss.item(), abs=1e-3)
            assert reply.gradient_norm == pytest.approx(norms[-1], abs=1e-3)
    assert min(norms) < 0.4 < max(norms)
    assert reply.loss < 3.6  # From log(128), which is 4.85.


@pytest.mark.parametrize("padding", [0, -1])
def test_an_embeddings_padding_row_takes_no_gradient(setting, client, module, padding):
    module.emb = nn.Embedding(128, 16, padding_idx=padding)
    name, row = f"padded{padding}", module.emb.padding_idx
    rondo.save(module, setting[0].folder / f"{name}.safetensors")
    client.reload()
    x, targets = random_batch()
    x[3:, 1:] = row
    y = module(x)[0]
    dy = torch.randn_like(y)
    y.backward(dy)
    got = client.backward(name, x, dy=dy, gradients="grad.emb.weight").gradients
    assert_close(got, {"grad.emb.weight": module.emb.weight.grad})
    with client.create_trainer(name, ADAM) as trainer:
        assert not step(trainer, (torch.full_like(x, row), targets)).skipped
        step(trainer, (x, targets))
        moved = changes(trainer.weights(), module.state_dict())["emb.weight"].any(1)
    assert set(moved.nonzero().flatten().tolist()) == set(x.flatten().tolist()) - {row}


@pytest.mark.parametrize("given", ["targets", "dy"])
def test_a_ragged_step_moves_only_what_is_not_frozen(client, module, given):
    start = copy.deepcopy(module.double().state_dict())
    x, targets, lengths = (
        torch.randint(128, (3, 6)),
        torch.randn(3, 6, 128),
        torch.tensor([6, 0, 2]),
    )
    y = module(x.T)[0].transpose(0, 1)
    y.retain_grad()
    real = torch.arange(6) < lengths[:, None]
    loss = mse_loss(y[real], targets[real].double())
    loss.backward()
    targets[~real] = torch.nan
    options = {"dy": y.grad} if given == "dy" else {"targets": targets, "loss": "mse"}
    frozen = ["emb", "fc.bias"]
    with client.create_trainer("characters", rondo.Optimizer(kind="sgd"), frozen=frozen) as trainer:
        reply = trainer.step(x, lengths=lengths, batch_first=True, learning_rate=1000, **options)
        got = changes(trainer.weights(), start)
    assert reply.loss == (None if given == "dy" else pytest.approx(loss.item(), rel=1e-5))
    want = {name: -1000 * weight.grad for name, weight in module.named_parameters()}
    assert_close(got, want | {name: 0 * want[name] for name in ("emb.weight", "fc.bias")})


@pytest.mark.parametrize("head", [[], ["softmax"], ["log_softmax"]], ids=str)
@pytest.mark.parametrize("last_step", [False, True])
def test_cross_entropy_trains_every_head_and_a_tied_embedding(setting, client, head, last_step):
    layers = nn.ModuleDict({"emb": nn.Embedding(9, 5), "rnn": nn.LSTM(5, 7, proj_size=5)})
    after = [{"lastStep": True}] * last_step + [{"linear": "emb"}]
    config = {"before": [{"embedding": "emb"}], "after": after + [{"activation": a} for a in head]}
    save_model(setting[0].folder, "tied", layers, config)
    assert client.reload() == []
    start = copy.deepcopy(layers.double().state_dict())
    x, lengths = torch.randint(9, (6, 4)), torch.tensor([2, 0, 6, 5])
    y = layers["rnn"](layers["emb"](x))[0] @ layers["emb"].weight.T
    real = torch.arange(6)[:, None] < lengths
    if last_step:
        y, real = y[lengths - 1, range(4)], lengths > 0
    targets = torch.randint(9, real.shape).masked_fill(~real, 99)
    targets[..., 3] = -100
    loss = cross_entropy(y[real], targets[real])
    loss.backward()
    with client.create_trainer("tied", rondo.Optimizer(kind="sgd", learning_rate=100)) as trainer:
        reply = step(trainer, (x, targets), lengths=lengths)
        got = changes(trainer.weights(), start)
    assert reply.loss == pytest.approx(loss.item(), rel=1e-5)
    assert_close(got, {name: -100 * weight.grad for name, weight in layers.named_parameters()})


def test_a_step_that_runs_out_of_memory_changes_nothing(tmp_path, device):
    save_characters(tmp_path)
    with (
        serve(tmp_path, device, "--max-device-bytes=32MiB") as server,
        rondo.Client(server.address) as client,
    ):
        one, other = (client.create_trainer("characters", ADAM) for _ in range(2))
        failures = 0
        for steps in range(60, 0, -1):  # It fails later and later, until the batch fits.
            batch = torch.randint(128, (2, steps, 250))
            try:
                loss = step(one, batch).loss
                break
            except rondo.RondoError as error:
                failures += "out of device memory" in error.message
        assert failures == 60 - steps > 10
        assert step(other, batch).loss == loss
        np.testing.assert_equal(one.weights(), other.weights())


@pytest.mark.parametrize("precision", ["f16", "bf16"])
def test_a_bare_stack_trains_in_16_bits(setting, client, precision):
    gru = nn.GRU(6, 20, 2, bidirectional=True)
    save_model(setting[0].folder, "bare", gru)
    assert client.reload() == []
    x, targets = torch.randn(5, 3, 6), torch.randn(5, 3, 40)
    sgd = rondo.Optimizer(kind="sgd", learning_rate=3)
    with client.create_trainer("bare", sgd, precision=precision) as trainer:
        for _ in range(4):
            start = {name: torch.from_numpy(own) for name, own in trainer.weights().items()}
            gru.load_state_dict(start)
            gru.zero_grad()
            mse_loss(gru(x)[0], targets).backward()
            trainer.step(x, targets, loss="mse")
            want = {name: -3 * weight.grad for name, weight in gru.named_parameters()}
            assert_close(changes(trainer.weights(), start), want, precision)


def test_a_step_that_is_not_finite_is_skipped(client):
    with client.create_trainer("characters", ADAM) as trainer:
        before = trainer.weights()
        reply = trainer.step(random_batch()[0], torch.full((6, 3, 128), torch.inf), loss="mse")
        assert (reply.skipped, trainer.steps) == (True, 1)
        np.testing.assert_equal(trainer.weights(), before)


def test_steps_whose_replies_are_lost_are_applied_once(setting, client):
    batches = [random_batch() for _ in range(4)]
    with client.create_trainer("characters", ADAM) as trainer:
        want = [step(trainer, batch).loss for batch in batches]
        weights = trainer.weights()
    with (
        Front(setting[0].address) as front,
        rondo.Client(front.address).create_trainer("characters", ADAM) as trainer,
    ):
        front.lose = 3
        assert step(trainer, batches[0]).loss == want[0]
        trainer.retry_timeout = 0
        # The caller then repeats the batch that had no answer, or goes on to the next.
        for lost, then in ((1, 1), (2, 3)):
            front.lose = 1
            with pytest.raises(rondo.RondoError, match="the reply was lost"):
                step(trainer, batches[lost])
            reply = step(trainer, batches[then])
            assert (reply.step, reply.loss) == (then + 1, want[then])
        np.testing.assert_equal(trainer.weights(), weights)


@pytest.mark.parametrize("kind", OPTIMISERS)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, shakespeare, device, kind):
    def train(trainer, batches):
        return [step(trainer, batch, carry_state=True).loss for batch in batches]

    save_characters(tmp_path)
    optimiser = rondo.Optimizer(kind=kind, clip_norm=0.4, **OPTIMISERS[kind][0])
    with serve(tmp_path, device) as server:
        trainer = rondo.Client(server.address).create_trainer("characters", optimiser, frozen="emb")
        train(trainer, shakespeare[:10])
        assert trainer.save_checkpoint("ten") == 10
        want, weights = train(trainer, shakespeare[10:20]), trainer.weights()
        server.kill()
    with serve(tmp_path, device) as server:
        trainer = rondo.Client(server.address).resume_trainer("characters", "ten")
        assert (trainer.steps, trainer.info.frozen) == (10, ["emb.weight"])
        assert train(trainer, shakespeare[10:20]) == want
        np.testing.assert_equal(trainer.weights(), weights)


def checkpoint_and_go_on(server):
    """A trainer that is a step past its checkpoint "last", and the weights in that."""
    trainer = rondo.Client(server.address).create_trainer("characters", ADAM)
    step(trainer, random_batch())
    trainer.save_checkpoint("last")
    weights = trainer.weights()
    step(trainer, random_batch())
    trainer.retry_timeout = 0
    return trainer, weights


def assert_last_checkpoint_holds(server, weights):
    with rondo.Client(server.address).resume_trainer("characters", "last") as trainer:
        assert trainer.steps == 1
        np.testing.assert_equal(trainer.weights(), weights)


def test_a_kill_while_saving_leaves_the_last_checkpoint_whole(tmp_path, device):
    save_characters(tmp_path, hidden=512)
    folder = tmp_path / "checkpoints"
    with serve(tmp_path, device) as server, ThreadPoolExecutor() as pool:
        trainer, weights = checkpoint_and_go_on(server)
        # A save that ends before the server is caught at it is undone, and tried again.
        last = (folder / "last.safetensors").read_bytes()
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            saving = pool.submit(trainer.save_checkpoint, "last")
            while len(list(folder.iterdir())) == 1 and not saving.done():
                pass
            with server.stopped():
                if len(list(folder.iterdir())) > 1:
                    server.kill()
                    break
            saving.result()
            (folder / "last.safetensors").write_bytes(last)
        assert saving.exception().code == StatusCode.UNAVAILABLE
    with serve(tmp_path, device) as server:
        assert_last_checkpoint_holds(server, weights)


def test_a_full_disk_fails_the_save_and_leaves_the_last_checkpoint_whole(tmp_path, device):
    save_characters(tmp_path)
    with serve(tmp_path, device) as server:
        trainer, weights = checkpoint_and_go_on(server)
        limit = partial(resource.prlimit, server.process.pid, resource.RLIMIT_FSIZE)
        before = limit((65536, limit()[1]))
        for write in (partial(trainer.save_checkpoint, "last"), trainer.publish):
            with pytest.raises(rondo.RondoError, match="File too large"):
                write()
        assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["last.safetensors"]
        assert_last_checkpoint_holds(server, weights)
        limit(before)
        assert (trainer.save_checkpoint("last"), trainer.publish()) == (2, 2)


def test_serving_changes_only_when_the_weights_are_published(client, module):
    x = random_batch()[0]
    old = module(x)[0]
    with client.create_trainer("published", ADAM) as trainer, client.stream("published") as stream:
        stream.open(0)
        step(trainer, random_batch())
        assert_close({"y": client.forward("published", x).y}, {"y": old})
        assert trainer.publish() == 2
        module.load_state_dict({name: torch.tensor(w) for name, w in trainer.weights().items()})
        step(trainer, random_batch())
        assert_close({"y": client.forward("published", x).y}, {"y": module(x)[0]})
        assert_close({"y": stream.feed(0, x[:, 0])}, {"y": old[:, 0]})


def test_the_asyncio_client_trains_lists_and_deletes(setting):
    async def main():
        client = rondo.AsyncClient(setting[0].address)
        async with await client.create_trainer("characters", ADAM) as trainer:
            steps = (step(trainer, random_batch()) for _ in range(2))
            first, second = await asyncio.gather(*steps, return_exceptions=True)
            assert first.step == 1
            assert "one step at a time" in str(second)
            (listed,) = await client.trainers()
            assert listed.info == trainer.info
            assert (await step(listed, random_batch())).step == 2
            await listed.delete()
            with pytest.raises(rondo.RondoError) as raised:
                await trainer.weights()
            assert raised.value.code == StatusCode.NOT_FOUND
        assert await client.trainers() == []

    asyncio.run(main())


def test_misuse_is_refused_by_name_and_takes_no_step(server, client):
    with pytest.raises(rondo.RondoError, match="--allow-training"):
        rondo.Client(server.address).create_trainer("lstm", ADAM)
    with pytest.raises(rondo.RondoError, match="lion"):
        client.create_trainer("characters", rondo.Optimizer(kind="lion"))
    with pytest.raises(rondo.RondoError, match="absent"):
        client.resume_trainer("characters", "absent")
    with pytest.raises(rondo.RondoError, match='the precision is "half"'):
        client.create_trainer("characters", ADAM, precision="half")
    x, targets = random_batch()
    with client.create_trainer("characters", ADAM) as trainer:
        with pytest.raises(ValueError, match="need each other"):
            trainer.step(x, targets)
        with pytest.raises(ValueError, match="the loss is 'hinge'"):
            trainer.step(x, targets, loss="hinge")
        with pytest.raises(rondo.RondoError, match="targets"):
            step(trainer, (x, targets[1:]))
        assert step(trainer, (x, targets)).step == 1
