"""Graphs with state: their tapes, their training through chunks, and publishing as ONNX."""

import copy
import shutil

import onnx
import pytest
import torch
from grpc import StatusCode
from harness import Server, assert_close
from torch import nn
from torch.nn import functional

import rondo

ADAMW = rondo.Optimizer(kind="adamw", learning_rate=0.01)


class Step(nn.Module):
    def __init__(self, activation=torch.tanh):
        super().__init__()
        self.cell, self.norm, self.head = nn.GRUCell(3, 5), nn.LayerNorm(5), nn.Linear(5, 4)
        self.activation = activation

    def forward(self, obs, h):
        h = self.cell(self.activation(obs), h)
        return self.head(self.norm(h)), h

    def run(self, x, h):
        """From [steps, batch, 3] to [steps, batch, 4], and the last state."""
        ys = []
        for obs in x:
            y, h = self(obs, h)
            ys.append(y)
        return torch.stack(ys), h


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb, self.lstm, self.head = nn.Embedding(30, 4), nn.LSTM(4, 9, 2), nn.Linear(9, 30)

    def forward(self, ids):
        return self.head(self.lstm(self.emb(ids))[0])


def save_step(module, path):
    rondo.save(module, path, example=(torch.randn(2, 3), torch.randn(2, 5)), state={"h": "y1"})


@pytest.fixture
def setting(device, tmp_path):
    modules = {"step": Step(), "stack": Stack()}
    save_step(modules["step"], tmp_path / "models/step.onnx")
    ids = torch.randint(30, (5, 1))
    axes = {"ids": {0: "steps", 1: "batch"}}
    path = tmp_path / "models/stack.onnx"
    torch.onnx.export(
        modules["stack"],
        ids,
        path,
        input_names=["ids"],
        output_names=["y"],
        dynamic_axes=axes,
        dynamo=False,
    )
    flags = ["--allow-training", "--allow-publishing", f"--checkpoints={tmp_path}/checkpoints"]
    with (
        Server(tmp_path / "models", f"--devices={device}", *flags) as server,
        rondo.Client(server.address) as client,
    ):
        yield client, modules, tmp_path / "models"


def gradients_of(module, loss, **inputs):
    leaves = inputs | dict(module.named_parameters())
    gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    return {f"grad.{name}": own for name, own in zip(leaves, gradients, strict=True)}


@pytest.mark.parametrize("batch_first", [False, True])
def test_x_and_dy_go_through_a_graphs_steps_with_or_without_a_tape(setting, batch_first):
    client, module = setting[0], setting[1]["step"].double()
    lengths = torch.tensor([4, 0, 6])
    x, h = (
        torch.randn(7, 3, 3).double().requires_grad_(),
        torch.zeros(3, 5).double().requires_grad_(),
    )
    y = module.run(x, h)[0] * (torch.arange(7)[:, None, None] < lengths[:, None])
    dy = torch.randn(y.shape)
    want = gradients_of(module, (y * dy).sum(), x=x, h=h)
    want["dx"], want["grad.h"] = (
        want.pop("grad.x").transpose(0, int(batch_first)),
        want["grad.h"][:, None],
    )
    x, y, dy = (one.float().transpose(0, int(batch_first)) for one in (x, y, dy))
    given = {"lengths": lengths, "batch_first": batch_first}
    assert_close(client.backward("step", x, dy=dy, **given).gradients, want)
    for names in (None, ["dx"], ["dx"], ["grad.head.bias"]):
        reply = client.forward("step", x, keep_tape=True, **given)
        assert_close({"y": reply.y}, {"y": y})
        got = client.backward("step", tape=reply.tape, dy=dy, gradients=names).gradients
        assert_close(got, {name: want[name] for name in names or want})
    with pytest.raises(rondo.RondoError) as spent:
        client.backward("step", tape=reply.tape, dy=dy)
    assert spent.value.code == StatusCode.NOT_FOUND


def test_a_tape_by_names_serves_the_gradients_at_any_outputs(setting):
    client, module = setting[0], setting[1]["step"]
    inputs = {"obs": torch.randn(4, 3).requires_grad_(), "h": torch.randn(4, 5).requires_grad_()}
    for names in (["y"], ["y1"], ["y1"], ["y", "y1"]):
        outputs = dict(zip(("y", "y1"), module(**inputs), strict=True))
        dy = {name: torch.randn_like(outputs[name]) for name in names}
        reply = client.forward("step", inputs, keep_tape=True)
        assert_close(reply.y, outputs)
        want = gradients_of(module, sum((outputs[name] * dy[name]).sum() for name in dy), **inputs)
        assert_close(client.backward("step", tape=reply.tape, dy=dy).gradients, want)


def test_a_backward_call_that_does_not_fit_is_refused_by_name(setting):
    client, obs, dy = setting[0], torch.randn(4, 3), torch.randn(4, 4)
    for inputs, options, cause in (
        ({"obs": obs}, {"dy": {"z": dy}}, 'no such output; it has "y", "y1"'),
        ({"obs": obs}, {"dy": {"y": dy[1:]}}, r'the gradient at "y" has shape \[3, 4\]'),
        ({"obs": obs}, {"dy": {"y": dy}, "gradients": "dx"}, 'no gradient "dx"; it has "grad.obs"'),
        ({"obs": obs}, {"lengths": [1]}, "lengths are for several steps"),
        ({"obs": obs, "c": obs}, {}, 'no input "c"'),
        ({"obs": torch.zeros(0, 2, 1, 3)}, {}, "no steps"),
    ):
        with pytest.raises(rondo.RondoError, match=cause):
            client.backward("step", inputs, **options)


def test_an_index_out_of_range_fails_its_call_and_changes_nothing(setting, tmp_path):
    client, modules, folder = setting
    ids = torch.randint(30, (5, 2))
    rondo.save(modules["stack"], folder / "words.onnx", example=ids)
    client.reload()
    with client.create_trainer("words", ADAMW) as trainer:
        with pytest.raises(rondo.RondoError, match="out of range"):
            trainer.step(ids + 30, ids, loss="cross_entropy")
        assert trainer.steps == 0
        torch.testing.assert_close(
            trainer.state_dict(), dict(modules["stack"].state_dict()), rtol=0, atol=0
        )


def test_truncated_backpropagation_gives_pytorchs_weights_across_a_checkpoint(setting):
    client, module = setting[0], copy.deepcopy(setting[1]["step"]).double()
    optimiser, h = torch.optim.AdamW(module.parameters(), 0.01), torch.zeros(3, 5).double()
    trainer = client.create_trainer("step", ADAMW)
    for step in range(6):
        x, classes = torch.randn(5, 3, 3), torch.randint(4, (5, 3))
        y, h = module.run(x.double(), h.detach())
        loss = functional.cross_entropy(y.flatten(0, 1), classes.flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        assert_close({"y": trainer.forward(x, carry_state=True).y}, {"y": y})
        got = trainer.step(x, classes, loss="cross_entropy", carry_state=True).loss
        assert got == pytest.approx(loss.item(), rel=1e-5)
        if step == 2:
            trainer.save_checkpoint("half")
            trainer = client.resume_trainer("step", "half")
    assert_close(trainer.state_dict(), dict(module.state_dict()))
    with pytest.raises(rondo.RondoError, match=r"carried state is .* batch of 2"):
        trainer.step(x[:, :2], classes[:, :2], loss="cross_entropy", carry_state=True)


def test_a_loss_passes_over_the_padding(setting):
    client, module = setting[0], setting[1]["step"]
    x, targets, lengths = torch.randn(5, 3, 3), torch.randn(5, 3, 4), torch.tensor([2, 4, 1])
    real = torch.arange(5)[:, None] < lengths
    want = functional.huber_loss(module.run(x, torch.zeros(3, 5))[0][real], targets[real])
    norm = torch.cat([own.flatten() for own in gradients_of(module, want).values()]).norm()
    x[~real] = targets[~real] = torch.nan
    with client.create_trainer("step", ADAMW) as trainer:
        reply = trainer.step(x, targets, loss="huber", lengths=lengths)
    assert (reply.loss, reply.gradient_norm) == pytest.approx((want.item(), norm.item()), rel=1e-5)


def test_a_graph_is_published_as_onnx_and_a_checkpoint_needs_its_nodes(setting):
    client, modules, folder = setting
    x = torch.randn(5, 3, 3)
    with (
        client.create_trainer("step", ADAMW) as trainer,
        client.create_trainer("step", ADAMW) as other,
    ):
        for version in (2, 3):
            trainer.step(x, torch.randn(5, 3, 4), loss="mse")
            assert trainer.publish() == version
        onnx.checker.check_model(folder / "step/3/model.onnx")
        modules["step"].load_state_dict(trainer.state_dict())
        assert_close(
            {"y": client.forward("step", x).y}, {"y": modules["step"].run(x, torch.zeros(3, 5))[0]}
        )
        with pytest.raises(rondo.RondoError, match="someone else has added version 3"):
            other.publish()
        trainer.save_checkpoint("tanh")
        save_step(Step(torch.relu), folder / "step/4/model.onnx")
        client.reload()
        with pytest.raises(rondo.RondoError, match="other layers"):
            trainer.publish(force=True)
    with pytest.raises(rondo.RondoError, match="does not fit the model"):
        client.resume_trainer("step", "tanh")


def test_a_native_onnx_file_is_published_with_its_own_nodes_and_names(setting):
    client, _, folder = setting
    ids = torch.randint(30, (6, 2))
    assert client.model("stack").engine == "native"
    with client.create_trainer("stack", ADAMW) as trainer:
        trainer.step(ids, ids, loss="cross_entropy")
        assert trainer.publish() == 2
        assert_close({"y": client.forward("stack", ids).y}, {"y": trainer.forward(ids).y})
    before, after = (
        onnx.load(folder / path).graph for path in ("stack.onnx", "stack/2/model.onnx")
    )
    assert before.node == after.node
    for old, new in zip(before.initializer, after.initializer, strict=True):
        assert (old.name, old.dims) == (new.name, new.dims)
        assert old.raw_data != new.raw_data


@pytest.mark.parametrize("name", ["silero_v6", "g2p_decoder"])
def test_a_well_known_file_keeps_its_config_once_it_is_published(data, setting, name):
    client, _, folder = setting
    shutil.copy(data / f"corpus/{name}.onnx", folder / "stock.onnx")
    client.reload()
    info = client.model("stock")
    x = torch.rand(4, 2, info.input_size)
    served = client.forward("stock", x, batch_first=False).y
    with client.create_trainer(
        "stock", rondo.Optimizer(kind="adam", learning_rate=1e-4)
    ) as trainer:
        for version in (2, 3):
            trainer.step(x, torch.rand_like(served), loss="mse", batch_first=False)
            assert trainer.publish() == version
        trained = trainer.forward(x, batch_first=False).y
    assert not torch.equal(trained, served)
    assert client.model("stock").frame == info.frame
    assert_close({"y": client.forward("stock", x, batch_first=False).y}, {"y": trained})


def test_a_whole_sequence_file_trains_only_in_its_own_layout(setting):
    client, _, folder = setting
    module = nn.Sequential(nn.ConstantPad1d((1, 0), 0), nn.Conv1d(3, 3, 2))
    x = torch.randn(3, 3, 3)
    rondo.save(module, folder / "causal.onnx", example=torch.randn(2, 3, 7))
    client.reload()
    with client.create_trainer("causal", ADAMW) as trainer:
        assert_close({"y": trainer.forward(x).y}, {"y": module(x).detach()})
        for batch_first in (False, True):
            with pytest.raises(rondo.RondoError, match="its file's own layout"):
                trainer.step(x, x, loss="mse", batch_first=batch_first)
