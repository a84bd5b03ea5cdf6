"""rondo.save to ONNX keeps each path that a module takes, at every size, or refuses it."""

import random

import onnx
import pytest
import torch
from saved_files import (
    SIZES,
    Net,
    assert_file_computes_as,
    in_training,
    metadata,
    operators,
    run,
    save,
    session_of,
)
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import rondo


def with_gru(compute):
    return Net(compute, rnn=nn.GRU(4, 5))


def with_cell(compute):
    cells = {"cell": nn.GRUCell(4, 4), "lstm": nn.LSTMCell(4, 4)}
    return Net(compute, **cells, stack=nn.GRU(4, 4, 2), fc=nn.Linear(4, 4))


@pytest.mark.parametrize(
    ("compute", "sizes"),
    [
        (lambda net, x: net.rnn(-x if len(x) == 1 else x)[0], ()),
        (lambda net, x: net.rnn(-x if x.size(1) == 1 else x)[0], ()),
        (lambda net, x: net.rnn(x.flip(0) if len(x) > 64 else x)[0], ((64, 1), (65, 1))),
        (
            lambda net, x: net.rnn(x)[0] * (2 if int(x.shape[0]) == 5003 else 1),
            ((5003, 1), (5004, 1)),
        ),
        (lambda net, x: net.rnn(-x if len(x) % 5 == 3 else x)[0], ((8, 1), (103, 2), (104, 2))),
        (lambda net, x: net.rnn(-x if len(x) * x.size(1) > 99 else x)[0], ((33, 3), (25, 4))),
        (lambda net, x: net.rnn(-x if len(x) == x.size(1) else x)[0], ((9, 9),)),
        (lambda net, x: -x if isinstance(len(x), int) and len(x) > 2 else x, ()),
        (lambda net, x: net.rnn(x)[0][min(len(x), 64) - 1], ((64, 1), (100, 2))),
    ],
)
def test_a_branch_on_sizes_is_kept(tmp_path, compute, sizes):
    module = with_gru(compute)
    model = save(module, tmp_path / "m.onnx")
    assert "If" in operators(model)
    assert_file_computes_as(model, module, sizes=(*SIZES, *sizes))


def test_regions_that_compute_alike_or_raise_leave_no_branch(tmp_path):
    def forward(net, x):
        if len(x) > 512:
            raise ValueError("too long")
        y = net.rnn(x)[0]
        return y[0] if len(x) == 1 else y[-1]

    module = with_gru(forward)
    model = save(module, tmp_path / "m.onnx")
    assert "If" not in operators(model)
    assert_file_computes_as(model, module)


def test_sizes_that_are_divided_leave_no_branch_and_no_check(tmp_path):
    def forward(net, x):
        x = x.permute(1, 2, 0) * (-1 if len(x) % 4 == 0 and len(x) % 2 else 1)
        return net.up(net.down(x))[..., : x.size(2)] + x

    module = Net(forward, down=nn.Conv1d(4, 4, 3, 2, 1), up=nn.ConvTranspose1d(4, 4, 2, 2))
    model = save(module, tmp_path / "m.onnx")
    assert not {"If", "Not"}.intersection(operators(model))
    assert_file_computes_as(model, module)


def plain_loop(net, x):
    state, y = None, []
    for step in x:
        state = net.lstm(net.fc(step).relu(), state)
        y.append(net.fc(state[0]))
    return torch.stack(y), *state


def by_index(net, x):
    h, y = x.new_zeros(x.size(1), 4), torch.zeros_like(x)
    for t in reversed(range(len(x))):
        h = net.cell(x[t], h)
        y[t] = h
    return y


def two_layers(net, x):
    steps = list(x.unbind(0))
    for cell in (net.cell, net.cell):
        h, outputs = None, []
        for t in range(len(steps)):
            h = cell(steps[t], h)
            outputs += [h]
        steps = outputs
    return torch.cat([net.fc(one)[None] for one in steps]), steps[-1], steps[0]


def counted(net, x):
    h, count, y = None, 0, torch.zeros_like(x)
    for step in x:
        h = net.cell(step, h)
        y[count] = h
        count += 1
    return y / count


def masked(net, x):
    h, y = torch.zeros(x.size(1), 4), []
    for t, (step, live) in enumerate(zip(x, x[..., :1] > 0, strict=True)):
        h = torch.where(live, net.cell(step, h), h / (t + 1))
        y.insert(0, (h, h.sum(1)))
    return torch.stack([one for one, _ in y], 1), y[0][1]


def from_its_list(net, x):
    y = [x[0]]
    for t in range(1, len(x)):
        y.append(torch.tanh(net.fc(y[t - 1]) + y[-1] * x[t : t + 1].squeeze(0)))
    return torch.stack(y)


def special_start(net, x):
    total = 0
    for t, step in enumerate(x):
        h = net.fc(step) if t == 0 else net.cell(step, h)  # noqa: F821
        total = total + h
    return total


def over_the_batch(net, x):
    return torch.stack([net.fc(x[:, row]).cumsum(0) for row in range(x.size(1))], 1)


def into_a_sized_list(net, x):
    h, y = None, [None] * len(x)
    for t in range(len(x)):
        y[t] = h = net.cell(x[t], h)
    return torch.stack(y)


def a_stack_step_by_step(net, x):
    h, y = None, []
    for step in x.split(1):
        out, h = net.stack(step, h)
        y.append(out)
    return torch.cat(y), h


def by_generators(net, x):
    return torch.stack(tuple(net.fc(step) for step in x)) + sum(step.sin() for step in x)


@pytest.mark.parametrize(
    ("compute", "kind"),
    [
        (plain_loop, "LSTM"),
        (by_index, "GRU"),
        (two_layers, "GRU"),
        (counted, "GRU"),
        (into_a_sized_list, "GRU"),
        (a_stack_step_by_step, "GRU"),
        (by_generators, "MatMul"),
        (masked, "Scan"),
        (from_its_list, "If"),
        (special_start, "If"),
        (over_the_batch, "CumSum"),
    ],
)
def test_a_loop_over_the_steps_fixes_no_length(tmp_path, compute, kind):
    module = with_cell(compute)
    model = save(module, tmp_path / "m.onnx")
    assert {"LSTM", "GRU", "Scan", "If", kind}.intersection(operators(model)) == {kind}
    assert_file_computes_as(model, module, sizes=(*SIZES, (4, 2), (120, 1)))


def resetting_by(is_time):
    def compute(net, x):
        h, y, net.seen = None, [], 0
        for t, step in enumerate(x):
            h = net.cell(step, None if is_time(net, t, y) else h)
            y.append(h)
        return torch.stack(y)

    return with_cell(compute)


def by_attribute(net, *_):
    net.seen += 1
    return net.seen == 100


def attending_to_its_past(net, x):
    y = [x[0]]
    for step in x:
        y.append(net.cell(step, torch.stack(y).mean(0)))
    return y[-1]


def breaking(net, x):
    h = None
    for t, step in enumerate(x):
        if t >= 50:
            break
        h = net.cell(step, h)
    return h


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, dy):
        return -dy


def hooking(net, x):
    y = net.rnn(x)[0]
    if y.requires_grad:
        y.register_hook(torch.neg)
    return y


def carrying(net, x):
    y, net.state = net.rnn(x, getattr(net, "state", None))
    return y


def warming_up(net, x):
    net.calls += 1
    return x if net.calls < 100 else -x


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (resetting_by(lambda _, t, y: t % 100 == 99), "branches on its counter"),
        (resetting_by(lambda _, t, y: len(y) == 100), "reads the whole of a list"),
        (resetting_by(by_attribute), '"seen" changes from pass to pass'),
        (with_cell(attending_to_its_past), "a loop over an open size"),
        (with_cell(breaking), "branches on its counter"),
        (with_gru(lambda net, x: x if x.sum() > 0 else -x), "branches on the values"),
        (with_gru(lambda net, x: x if x.max().item() < 99 else -x), "branches on the values"),
        (with_gru(lambda net, x: x if int(x.argmax()) else -x), "branches on the values"),
        (with_gru(lambda net, x: x if (x > 0).any().item() else -x), "branches on the values"),
        (with_gru(lambda net, x: x if random.random() < 2 else -x), "random numbers in Python"),
        (with_gru(lambda net, x: Reversal.apply(x)), "backward of its own, in Reversal"),
        (with_gru(hooking), "a hook on a tensor's gradient"),
        (with_gru(carrying), 'keeps "state" for its next call'),
        (Net(warming_up, calls=0), 'keeps "calls" for its next call'),
    ],
)
def test_what_cannot_be_kept_is_refused(tmp_path, module, cause):
    with pytest.raises(ValueError, match=cause):
        save(module, tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_all_causes_are_listed_with_their_lines(tmp_path):
    def forward(_, x):
        x = -x if x.sum() > 0 else x
        x = Reversal.apply(x)
        return torch.lgamma(x)

    with pytest.raises(ValueError, match="cannot be saved") as raised:
        save(Net(forward), tmp_path / "m.onnx")
    causes = str(raised.value).split("; ")
    for line, (cause, word) in enumerate(
        zip(causes, ("values", "Reversal", "lgamma"), strict=True), 1
    ):
        assert word in cause
        assert cause.endswith(f"({__file__}:{forward.__code__.co_firstlineno + line})")


def padded_ids(steps, batch):
    lengths = torch.randint(steps, (batch,)) + 1
    return {"x": torch.randint(1, 9, (steps, batch)) * (torch.arange(steps)[:, None] < lengths)}


def by_packing(net, ids, reduce):
    lengths = (ids != 0).sum(0)
    packed = pack_padded_sequence(net.emb(ids), lengths.tolist(), enforce_sorted=False)
    y, h = net.rnn(packed._replace(data=packed.data.tanh()))
    return reduce(pad_packed_sequence(y)[0], lengths), h


@pytest.mark.parametrize(
    "compute",
    [
        lambda net, ids: net.rnn(net.emb(ids))[0][(ids != 0).sum(0) - 1, range(ids.size(1))],
        lambda net, ids: by_packing(net, ids, lambda y, n: y[n - 1, torch.arange(len(n))]),
        lambda net, ids: by_packing(net, ids, lambda y, n: y.sum(0) / n[:, None]),
    ],
)
def test_lengths_that_are_computed_from_the_input_are_kept(tmp_path, compute):
    module = Net(compute, emb=nn.Embedding(9, 4), rnn=nn.GRU(4, 5, bidirectional=True))
    model = save(module, tmp_path / "m.onnx", padded_ids)
    assert_file_computes_as(model, module, padded_ids, (*SIZES, (30, 2), (30, 1)))


def test_a_call_fails_where_padding_past_the_longest_sequence_would_change_the_result(tmp_path):
    module = Net(
        lambda net, ids: by_packing(net, ids, lambda y, _: y.mean(0)),
        emb=nn.Embedding(9, 4),
        rnn=nn.GRU(4, 5),
    )
    session = session_of(save(module, tmp_path / "m.onnx", padded_ids))
    ids = torch.tensor([[1, 2], [3, 0], [0, 0]])
    torch.testing.assert_close(run(session, {"x": ids[:2]})["y"], module(ids)[0])
    with pytest.raises(Exception, match="the longest sequence must fill the steps"):
        run(session, {"x": ids})


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.a, self.b = nn.GRU(4, 5), nn.Linear(5, 2), nn.Linear(5, 1)

    def forward(self, x):
        y = self.rnn(x)[0]
        return self.a(y), self.b(y)


class Resetting(TwoHeads):
    def forward(self, x, h=None, reset=False):
        return self.rnn(x, None if reset else h)


class Conditioned(TwoHeads):
    def forward(self, x, extra=None):
        return self.rnn(x if extra is None else x + extra)[0]


@pytest.mark.parametrize(
    ("kind", "others", "cause"),
    [
        (TwoHeads, lambda _: {}, "a second output"),
        (
            Resetting,
            lambda batch: {"h": torch.randn(1, batch, 5), "reset": torch.tensor(batch > 1)},
            '"reset"',
        ),
        (Conditioned, lambda batch: {"extra": torch.randn(batch, 4)}, '"extra"'),
    ],
)
def test_more_heads_and_arguments_are_kept_in_onnx_and_refused_in_safetensors(
    tmp_path, kind, others, cause
):
    def inputs(steps, batch):
        return {"x": torch.randn(steps, batch, 4), **others(batch)}

    module = kind()
    example = {name: one.item() if name == "reset" else one for name, one in inputs(7, 3).items()}
    rondo.save(module, tmp_path / "m.onnx", example=example)
    model = onnx.load(tmp_path / "m.onnx")
    assert "If" not in operators(model)
    assert_file_computes_as(model, module, inputs)
    with pytest.raises(ValueError, match=rf"{cause}.*\.onnx"):
        rondo.save(module, tmp_path / "n.safetensors")


def test_the_module_and_the_random_numbers_are_left_as_they_were(tmp_path):
    def forward(net, x):
        net.log.append(len(x))
        return net.frozen(net.norm(net.drop(plain_loop(net, x)[0]).flatten(0, 1)))

    module = with_cell(forward)
    module.log, module.drop, module.norm = [], nn.Dropout(), nn.BatchNorm1d(4)
    module.frozen = nn.BatchNorm1d(4).eval()
    x, names = torch.randn(7, 3, 4), set(globals())
    weights, numbers = {k: v.clone() for k, v in module.state_dict().items()}, torch.get_rng_state()
    rondo.save(module, tmp_path / "m.onnx", example=x)
    assert torch.get_rng_state().equal(numbers)
    torch.testing.assert_close(dict(module.state_dict()), weights, rtol=0, atol=0)
    assert (module.log, module.norm.training, module.frozen.training) == ([], True, False)
    assert set(globals()) == names
    model = onnx.load(tmp_path / "m.onnx")
    buffers = ["running_mean", "running_var", "num_batches_tracked"]
    assert [one.key for one in model.training_info[0].update_binding] == [
        f"norm.{one}" for one in buffers
    ]
    assert metadata(model, "rondo.frozen") == [f"frozen.{one}" for one in buffers]


def test_dropout_in_a_loop_is_drawn_ahead_for_each_step(tmp_path):
    def forward(net, x):
        h, y = torch.zeros_like(x[0]), []
        for step in x:
            h = net.drop(step + 0 * h)
            y.append(h)
        return torch.stack(y)

    model = in_training(save(Net(forward, drop=nn.Dropout(0.25)), tmp_path / "m.onnx"))
    assert {"RandomUniformLike", "Scan"} <= set(operators(model))
    [y] = run(session_of(model), {"x": torch.ones(500, 2, 4)}).values()
    torch.testing.assert_close(y.unique(), torch.tensor([0, 4 / 3]))
    torch.testing.assert_close(
        (y == 0).float().mean(0), torch.full([2, 4], 0.25), rtol=0, atol=0.15
    )


def test_a_module_that_cannot_be_captured_in_training_is_saved_as_untrainable(tmp_path):
    module = with_gru(lambda net, x: net.rnn(-x if net.training and x.sum() > 0 else x)[0])
    model = save(module, tmp_path / "m.onnx")
    assert "in training mode, it branches on the values" in metadata(model, "rondo.untrainable")
    assert_file_computes_as(model, module)


def test_a_step_names_its_state_by_outputs_or_by_arguments(tmp_path):
    class Step(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(4, 5, 2)

        def forward(self, obs, state, goal):
            return self.lstm((obs + goal)[None], state)

    example = (torch.ones(1, 4), (torch.zeros(2, 1, 5), torch.zeros(2, 1, 5)), torch.ones(1, 4))
    pairs = {"state_0": "y1", "state_1": "y2"}
    want = {
        "state": [{"input": a, "output": b} for a, b in pairs.items()],
        "held": [{"input": "goal"}],
    }
    for state in (pairs, ["state"]):
        assert (
            rondo.save(Step(), tmp_path / "m.onnx", example=example, state=state, held=["goal"])
            == want
        )
    ports = session_of(onnx.load(tmp_path / "m.onnx")).get_inputs()
    assert [one.shape for one in ports] == [["obs_0", 4], *[[2, "obs_0", 5]] * 2, ["obs_0", 4]]
    for state, cause in (
        (["h"], '"h" is no input'),
        ({"obs": "z"}, "the outputs"),
        (["obs"], "not plain"),
    ):
        with pytest.raises(ValueError, match=cause):
            rondo.save(Step(), tmp_path / "m.onnx", example=example, state=state)
