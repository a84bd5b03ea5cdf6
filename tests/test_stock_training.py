"""Gradients and training of ONNX files that rondo.save has not written."""

import json

import onnx
import pytest
import torch
from harness import Server, assert_close
from onnx import numpy_helper, parser
from torch import nn
from torch.nn import functional

import rondo

ADAM = rondo.Optimizer(kind="adam", learning_rate=0.01)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def client(device, folder, tmp_path_factory):
    flags = ["--allow-training", "--allow-publishing"]
    flags.append(f"--checkpoints={tmp_path_factory.mktemp('checkpoints')}")
    with (
        Server(folder, f"--devices={device}", *flags) as server,
        rondo.Client(server.address) as own,
    ):
        yield own


@pytest.fixture
def serve(client, folder):
    def serve(name, nodes, inputs="float[B,C,T] x", **weights):
        header = '<ir_version: 9, opset_import: ["": 17]>'
        file = parser.parse_model(f"{header} g({inputs}) => (float[B,D,U] y) {{ {nodes} }}")
        for own, weight in weights.items():
            file.graph.initializer.append(numpy_helper.from_array(weight.numpy(), own))
        onnx.save(file, folder / f"{name}.onnx")
        client.reload()

    return serve


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb, self.lstm, self.head = nn.Embedding(7, 4), nn.LSTM(4, 4, 2), nn.Linear(4, 7)

    def forward(self, ids):
        return self.head(self.lstm(self.emb(ids))[0])

    def export(self, path, *, folded):
        torch.onnx.export(
            self,
            torch.randint(7, (5, 1)),
            path,
            input_names=["ids"],
            output_names=["y"],
            dynamic_axes={"ids": {0: "steps", 1: "batch"}},
            dynamo=False,
            do_constant_folding=folded,
        )


@pytest.mark.parametrize(
    ("node", "function"),
    [
        ("ReduceL2<axes=[2]>", lambda x: x.norm(dim=2, keepdim=True)),
        ("GlobalLpPool", lambda x: x.norm(dim=2, keepdim=True)),
        ("LpPool<kernel_shape=[4], p=3>", lambda x: x.norm(3, dim=2, keepdim=True)),
        ("LpNormalization", lambda x: functional.normalize(x, dim=2) * x.any(2, keepdim=True)),
    ],
)
def test_the_norm_of_zeros_has_a_gradient_of_zero(client, serve, node, function):
    serve("norm", f"y = {node}(x)")
    x = torch.randn(2, 3, 4)
    x[1, 1] = 0
    y = function(x.requires_grad_())
    dy = torch.randn_like(y)
    assert_close(client.infer("norm", {"x": x}), {"y": y})
    got = client.backward("norm", {"x": x}, dy={"y": dy}).gradients
    assert_close(got, {"grad.x": torch.autograd.grad(y, x, dy)[0]})


def test_a_softmax_that_is_cast_still_gives_probabilities(client, serve):
    nodes = "a = MatMul(x, w) h = Cast<to=10>(a) s = Softmax(h) y = Cast<to=1>(s)"
    serve("cast", nodes, "float[B,C,4] x", w=torch.randn(4, 4))
    x, classes = {"x": torch.randn(2, 3, 4)}, torch.randint(4, (2, 3))
    with client.create_trainer("cast", ADAM) as trainer:
        want = -trainer.forward(x).y["y"].gather(2, classes[..., None]).log().mean()
        got = trainer.step(x, classes, loss="cross_entropy").loss
    assert got == pytest.approx(want.item(), rel=1e-5)


def test_a_checkpoint_needs_the_same_attributes_and_constants(client, serve):
    def serve_with(dilation, scale):
        nodes = f"c = Conv<dilations=[{dilation}]>(x, w) y = Mul(c, scale)"
        serve("conv", nodes, "float[B,1,T] x", w=torch.randn(1, 1, 2), scale=torch.tensor(scale))

    serve_with(1, 2.0)
    with client.create_trainer("conv", ADAM) as trainer:
        trainer.save_checkpoint("conv")
    for other in ((2, 2.0), (1, 3.0)):
        serve_with(*other)
        with pytest.raises(rondo.RondoError, match="does not fit the model"):
            client.resume_trainer("conv", "conv")
    serve_with(1, 2.0)
    client.resume_trainer("conv", "conv").delete()


def test_an_input_that_the_config_fixes_is_no_weight(client, folder, serve):
    (folder / "fixed.json").write_text(json.dumps({"constants": {"gain": 2}}))
    nodes = "a = MatMul(x, w) y = Mul(a, gain)"
    serve("fixed", nodes, "float[B,C,4] x, float[1] gain", w=torch.randn(4, 4))
    x = {"x": torch.randn(2, 3, 4)}
    with client.create_trainer("fixed", ADAM) as trainer:
        trainer.step(x, x["x"], loss="mse")
        assert list(trainer.weights()) == ["w"]
        trainer.publish()
        assert_close(client.infer("fixed", x), trainer.forward(x).y)


def test_a_file_without_weights_says_so(client, serve):
    serve("plain", "y = Tanh(x)")
    with pytest.raises(rondo.RondoError, match="no weights to train"):
        client.create_trainer("plain", ADAM)


def test_a_refused_backward_call_leaves_its_tape(client, serve):
    serve("taped", "y = Neg(x)")
    x = torch.randn(2, 3, 4)
    tape = client.forward("taped", {"x": x}, keep_tape=True).tape
    with pytest.raises(rondo.RondoError, match="has shape"):
        client.backward("taped", tape=tape, dy={"y": x[1:]})
    assert_close(client.backward("taped", tape=tape, dy={"y": x}).gradients, {"grad.x": -x})


@pytest.mark.parametrize("folded", [False, True])
def test_biases_that_the_exporter_merged_are_published_apart(client, folder, folded):
    module, name, ids = Words(), f"merged{folded}", torch.randint(7, (5, 2))
    for own, weight in module.named_parameters():
        if "bias" in own:
            nn.init.zeros_(weight)
    module.export(folder / f"{name}.onnx", folded=folded)
    client.reload()
    with client.create_trainer(name, ADAM) as trainer:
        for version in (2, 3):
            trainer.step(ids, ids, loss="cross_entropy")
            assert trainer.publish() == version
        assert_close({"y": client.forward(name, ids).y}, {"y": trainer.forward(ids).y})
    onnx.checker.check_model(folder / name / "3/model.onnx")


def test_a_tied_weight_trains_as_one_or_not_at_all(client, folder):
    module, ids = Words(), torch.randint(7, (5, 2))
    module.head.weight = module.emb.weight
    module.export(folder / "tied.onnx", folded=False)
    client.reload()
    with pytest.raises(rondo.RondoError, match=r"share the weight emb\.weight; set graph to true"):
        client.create_trainer("tied", ADAM)
    (folder / "tied.json").write_text(json.dumps({"graph": True}))
    client.reload()
    functional.cross_entropy(module(ids).flatten(0, 1), ids.flatten()).backward()
    torch.optim.SGD(module.parameters(), 1).step()
    with client.create_trainer("tied", rondo.Optimizer(kind="sgd", learning_rate=1)) as trainer:
        trainer.step({"ids": ids}, ids, loss="cross_entropy")
        assert_close(trainer.state_dict(), dict(module.named_parameters()))
