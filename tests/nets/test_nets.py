"""Compares the word nets with a direct implementation of the paper's equations, and with nn.LSTM."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stancelab.nets import Batch
from stancelab.nets.registry import build_net, resolve_net_class

EMBEDDING_DIM = 6
# One full SIMD vector of the LSTM kernels, and a partial one.
HIDDEN_SIZE = 18
VOCABULARY_SIZE = 12
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.device_count(), reason="no GPU"))]
LSTM_OPTIONS = {"hidden": HIDDEN_SIZE, "dropout": 0, "bidirectional": True, "pooling": "mean", "peepholes": False}
TAN_OPTIONS = {"hidden": HIDDEN_SIZE, "dropout": 0, "attention": "paper", "peepholes": False, "divide_by_length": False}
RECURRENT_NETS = [
    ("lstm", LSTM_OPTIONS),
    ("lstm", LSTM_OPTIONS | {"bidirectional": False, "pooling": "last", "peepholes": True}),
    ("lstme", LSTM_OPTIONS | {"pooling": "last"}),
    ("lstme", LSTM_OPTIONS | {"peepholes": True, "target_scale": 0.1}),
    ("tan", TAN_OPTIONS),
    ("tan", TAN_OPTIONS | {"peepholes": True, "divide_by_length": True}),
    ("tan", TAN_OPTIONS | {"attention": "target", "target_scale": 0.5}),
]
NETS_WITHOUT_PEEPHOLES = [(name, options) for name, options in RECURRENT_NETS if not options["peepholes"]]
ALL_NETS = [("nbow", {"dropout": 0}), *RECURRENT_NETS]
POSTS = [[1, 2, 3], [4, 1, 1, 5, 9], [7], [8, 2, 6]]
WORD_IDS = st.integers(0, VOCABULARY_SIZE - 1)


def make_net_and_vectors(name, options, device="cpu"):
    torch.manual_seed(0)
    net = build_net(resolve_net_class(name), EMBEDDING_DIM, options).double()
    for parameter in net.parameters():
        torch.nn.init.uniform_(parameter, -0.6, 0.6)
    vectors = torch.randn(VOCABULARY_SIZE, EMBEDDING_DIM).to(device).requires_grad_()
    return net.float().to(device), vectors


def make_padded_batch(vectors, posts, targets, padding_id=0):
    max_length = max(map(len, posts))
    ids = torch.tensor([post + [padding_id] * (max_length - len(post)) for post in posts], device=vectors.device).T
    lengths = torch.tensor([len(post) for post in posts], device=vectors.device)
    return Batch(vectors, ids, lengths, targets)


@contextmanager
def record_nn_lstm_calls(net):
    """Yield a list that receives (is_autocast_enabled, output dtype) at each call of one of the net's nn.LSTMs."""
    calls = []

    def record_call(module, inputs, outputs):
        calls.append((torch.is_autocast_enabled("cpu"), outputs[0].dtype))

    hooks = [lstm.register_forward_hook(record_call) for lstm in net.recurrent.lstms]
    yield calls
    for hook in hooks:
        hook.remove()


def run_with_scan(net, batch):
    """Return the logits from the default implementation, and assert that it is the scan."""
    with record_nn_lstm_calls(net) as calls:
        logits = net(batch)
    assert calls == []
    return logits


def run_with_nn_lstm(net, batch):
    """Return the logits from nn.LSTM, as on a GPU, and assert that it ran for each direction."""
    with mock.patch.object(net.recurrent, "_should_use_nn_lstm", return_value=True), record_nn_lstm_calls(net) as calls:
        logits = net(batch)
    assert len(calls) == len(net.recurrent.lstms)
    return logits


def compute_reference_states(lstm, peepholes, inputs):
    """Compute one direction's hidden states for one post, by the paper's Equation 2."""
    hidden_state = inputs.new_zeros(HIDDEN_SIZE)
    cell = inputs.new_zeros(HIDDEN_SIZE)
    states = []
    for step_input in inputs:
        gates = lstm.weight_ih_l0 @ step_input + lstm.weight_hh_l0 @ hidden_state + lstm.bias_ih_l0 + lstm.bias_hh_l0
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4)
        if peepholes is not None:
            input_peephole, forget_peephole, output_peephole = (cell @ peepholes).chunk(3)
            input_gate = input_gate + input_peephole
            forget_gate = forget_gate + forget_peephole
            output_gate = output_gate + output_peephole
        cell = torch.sigmoid(forget_gate) * cell + torch.sigmoid(input_gate) * torch.tanh(candidate)
        hidden_state = torch.sigmoid(output_gate) * torch.tanh(cell)
        states.append(hidden_state)
    return torch.stack(states)


def compute_reference_logits(name, options, net, word_vectors, target_vector):
    """Compute one post's logits from the net's parameters, without batching or padding."""
    if name == "nbow":
        return net.classify(word_vectors.sum(0))
    target_vector = target_vector * options.get("target_scale", 1)
    augmented_vectors = torch.cat([word_vectors, target_vector.expand_as(word_vectors)], 1)
    inputs = augmented_vectors if name == "lstme" else word_vectors
    lstms = net.recurrent.lstms
    peepholes = net.recurrent.peepholes if options["peepholes"] else [None, None]
    states = compute_reference_states(lstms[0], peepholes[0], inputs)
    last_state = states[-1]
    if len(lstms) == 2:
        backward_states = compute_reference_states(lstms[1], peepholes[1], inputs.flip(0)).flip(0)
        states = torch.cat([states, backward_states], 1)
        last_state = torch.cat([last_state, backward_states[0]])
    if name != "tan":
        return net.classify(last_state if options["pooling"] == "last" else states.mean(0))
    score_weight = torch.cat([net.scores.word.weight, net.scores.target.weight], 1)
    scores = augmented_vectors @ score_weight.T + net.scores.word.bias
    if options["attention"] == "target":
        scores = net.scores.v(scores.tanh())
    representation = (torch.softmax(scores, 0) * states).sum(0)
    if options["divide_by_length"]:
        representation = representation / len(word_vectors)
    if options["attention"] == "target":
        scale, shift = net.modulation(target_vector).chunk(2)
        representation = representation * (1 + scale) + shift
    return net.classify(representation)


def compute_actual_and_reference_logits(name, options, net, vectors):
    targets = vectors[[0, 10, 11, 0]]
    reference_logits = [
        compute_reference_logits(name, options, net, vectors[post], target)
        for post, target in zip(POSTS, targets, strict=True)
    ]
    return net(make_padded_batch(vectors, POSTS, targets)), torch.stack(reference_logits)


def compute_gradients(loss, net, vectors):
    return torch.autograd.grad(loss, [vectors, *net.parameters()], retain_graph=True)


def get_tolerances(device):
    # cuDNN multiplies in TF32.
    return {"atol": 2e-5 if device == "cpu" else 1e-2, "rtol": 1e-4}


def compute_attention_for_two_targets(attention):
    net, vectors = make_net_and_vectors("tan", TAN_OPTIONS | {"attention": attention})
    return [net.attention(make_padded_batch(vectors, POSTS, 5 * vectors[[target_id] * 4])) for target_id in (10, 11)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "options"), ALL_NETS)
def test_net_logits_match_equations(name, options, device):
    net, vectors = make_net_and_vectors(name, options, device)
    actual, expected = compute_actual_and_reference_logits(name, options, net, vectors)
    torch.testing.assert_close(actual, expected, **get_tolerances(device))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "options"), ALL_NETS)
def test_net_gradients_match_equations(name, options, device):
    net, vectors = make_net_and_vectors(name, options, device)
    logits, reference_logits = compute_actual_and_reference_logits(name, options, net, vectors)
    actual = compute_gradients(logits.square().sum(), net, vectors)
    expected = compute_gradients(reference_logits.square().sum(), net, vectors)
    torch.testing.assert_close(actual, expected, **get_tolerances(device))


@pytest.mark.parametrize(("name", "options"), ALL_NETS)
@settings(max_examples=15)
@given(posts=st.lists(st.lists(WORD_IDS, min_size=1, max_size=9), min_size=2, max_size=5), padding_id=WORD_IDS)
def test_net_logits_are_independent_of_batch(name, options, posts, padding_id):
    net, vectors = make_net_and_vectors(name, options)
    with torch.no_grad():
        batched_logits = net(make_padded_batch(vectors, posts, vectors[: len(posts)], padding_id))
        single_logits = [net(make_padded_batch(vectors, [post], vectors[[index]])) for index, post in enumerate(posts)]
    torch.testing.assert_close(batched_logits, torch.cat(single_logits), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("name", "options"), RECURRENT_NETS)
def test_net_in_bf16_approximates_fp32(name, options):
    net, vectors = make_net_and_vectors(name, options)

    def compute_logits_and_gradient(use_bf16):
        with torch.autocast("cpu", torch.bfloat16, enabled=use_bf16):
            logits = net(make_padded_batch(vectors, POSTS, vectors[:4])).float()
        gradients = compute_gradients(logits.square().sum(), net, vectors)
        return logits, torch.cat([gradient.flatten() for gradient in gradients])

    fp32_results = compute_logits_and_gradient(use_bf16=False)
    bf16_results = compute_logits_and_gradient(use_bf16=True)
    for expected, actual in zip(fp32_results, bf16_results, strict=True):
        assert 0 < (expected - actual).norm() < 0.03 * expected.norm()


def test_paper_attention_is_independent_of_target():
    first_weights, second_weights = compute_attention_for_two_targets("paper")
    assert torch.allclose(first_weights, second_weights, atol=1e-6)


def test_target_attention_depends_on_target():
    first_weights, second_weights = compute_attention_for_two_targets("target")
    assert (first_weights - second_weights).abs().max() > 1e-2


@pytest.mark.parametrize("attention", ["paper", "target"])
def test_attention_weights_sum_to_one(attention):
    weights, _ = compute_attention_for_two_targets(attention)
    torch.testing.assert_close(weights.sum(0), torch.ones(len(POSTS)))


def test_target_attention_is_independent_of_chunk_size(monkeypatch):
    net, vectors = make_net_and_vectors("tan", TAN_OPTIONS | {"attention": "target"})
    expected = net.attention(make_padded_batch(vectors, POSTS, vectors[:4]))
    monkeypatch.setattr("stancelab.nets.tan.MAX_BATCH_TOKENS", 4)
    torch.testing.assert_close(net.attention(make_padded_batch(vectors, POSTS, vectors[:4])), expected)


def test_nn_lstm_runs_outside_autocast():
    """Under autocast, cuDNN would compute in fp16 without loss scaling."""
    net, vectors = make_net_and_vectors("lstm", LSTM_OPTIONS)
    with record_nn_lstm_calls(net) as calls, torch.autocast("cpu", torch.bfloat16):
        run_with_nn_lstm(net, make_padded_batch(vectors, POSTS, vectors[:4]))
    assert calls == [(False, torch.float32)] * 2


@pytest.mark.parametrize(("name", "options"), NETS_WITHOUT_PEEPHOLES)
def test_scan_matches_nn_lstm(name, options):
    net, vectors = make_net_and_vectors(name, options)
    batch = make_padded_batch(vectors, POSTS, vectors[:4])
    torch.testing.assert_close(run_with_scan(net, batch), run_with_nn_lstm(net, batch))


@pytest.mark.parametrize("scale", [1e-3, 1, 30, 1e4])
@settings(max_examples=10)
@given(lengths=st.lists(st.integers(1, 30), min_size=17, max_size=40))
def test_scan_matches_nn_lstm_at_any_input_scale(scale, lengths):
    net, vectors = make_net_and_vectors("lstm", LSTM_OPTIONS)
    generator = np.random.default_rng(lengths)
    posts = [generator.integers(VOCABULARY_SIZE, size=length).tolist() for length in lengths]
    batch = make_padded_batch(scale * vectors.detach(), posts, vectors[[0] * len(posts)])
    with torch.no_grad():
        torch.testing.assert_close(run_with_scan(net, batch), run_with_nn_lstm(net, batch), atol=2e-5, rtol=0)


@pytest.mark.parametrize("hidden_size", [16, 37])
@pytest.mark.parametrize("thread_count", [1, 2])
def test_scan_gradients_match_nn_lstm(hidden_size, thread_count, monkeypatch):
    # The thread count selects OpenBLAS or oneDNN. 37 units are two full SIMD vectors and a partial one.
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    posts = [[1 + index % 9] * (1 + index % 5) for index in range(300)]
    net, vectors = make_net_and_vectors("lstm", LSTM_OPTIONS | {"hidden": hidden_size})
    batch = make_padded_batch(vectors, posts, vectors[[0] * len(posts)])
    scan_logits = run_with_scan(net, batch)
    actual = compute_gradients(scan_logits.square().mean(), net, vectors)
    expected = compute_gradients(run_with_nn_lstm(net, batch).square().mean(), net, vectors)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-3)


def test_scan_rejects_second_backward_pass():
    net, vectors = make_net_and_vectors("tan", TAN_OPTIONS)
    loss = net(make_padded_batch(vectors, POSTS, vectors[:4])).sum()
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
