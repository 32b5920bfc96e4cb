"""What only a GPU can show, through the public functions."""

import contextlib
import math

import pytest
import torch

from domainloss import DomainCrossEntropy, linear_token_losses
from domainloss.kernels import resolve_backend, token_losses
from domainloss.kernels.layout import Column
from tests.kernels.reference import reference_losses, reference_sums

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["triton", "torch"])
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton", minversion="3.3")
    return request.param


@contextlib.contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class Case:
    def __init__(self, backend, rows, length, vocab_size, domains, per_token):
        self.backend, self.domains = backend, domains
        self.shape, self.vocab_size, self.per_token = (rows, length), vocab_size, per_token

    def metric(self):
        return DomainCrossEntropy(map(str, range(self.domains)), shift_labels=True, backend=self.backend).to("cuda")

    def batch(self):
        logits = 3 * torch.randn(*self.shape, self.vocab_size, dtype=torch.bfloat16, device="cuda")
        labels = torch.randint(self.vocab_size, self.shape, device="cuda")
        labels[:, 2::5] = -100
        ids = torch.randint(self.domains, self.shape if self.per_token else self.shape[:1], device="cuda")
        return logits, labels, ids, torch.randint(9, self.shape, device="cuda")

    def sums(self, *batches):
        metric = self.metric()
        for batch in batches:
            metric.update(*batch)
        assert metric.sums.any()
        return metric.sums


CASES = {
    "few tokens": (2, 9, 128_256, 7, False),
    "short rows": (40, 12, 50_257, 7, True),
    "long rows": (3, 1300, 5001, 7, False),
    "many domains": (3, 1300, 5001, 1000, True),
}


@pytest.fixture(params=CASES)
def case(request, backend):
    return Case(backend, *CASES[request.param])


def test_auto_takes_triton():
    pytest.importorskip("triton", minversion="3.3")
    assert resolve_backend("auto", torch.device("cuda", 0)) == "triton"


def test_the_sums_match_float64(case):
    logits, labels, ids, sizes = batch = case.batch()
    losses, ids = reference_losses(logits, labels, shift_labels=True), ids.view(len(ids), -1).expand_as(labels)
    expected = reference_sums(case.domains, losses, labels, ids, sizes, case.vocab_size, shift_labels=True)
    torch.testing.assert_close(case.sums(batch).cpu(), expected, rtol=1e-5, atol=0)


def test_every_run_gives_equal_bits(case):
    # Batches take turns, so that what one leaves in memory is wrong for the next.
    batches = [case.batch() for _ in range(3)]
    expected = case.sums(*batches)
    for _ in range(30):
        assert torch.equal(case.sums(*batches), expected)


def test_an_update_never_waits_for_the_device(case):
    metric, batch = case.metric(), case.batch()
    expected = case.sums(batch, batch)
    losses = token_losses(*batch[:2], shift_labels=True, backend=case.backend)
    with no_sync():
        metric.update(*batch)
        metric.update_losses(losses, *batch[1:])
    assert torch.equal(metric.sums, expected)


def test_a_reset_never_waits_for_the_device(case):
    metric, batch = case.metric(), case.batch()
    metric.update(*batch)
    with no_sync():
        metric.reset()
        metric.update(*batch)
    assert torch.equal(metric.sums, case.sums(batch))


@pytest.mark.parametrize("document_length", [1, 5, 700])
def test_packed_rows_have_the_sums_of_their_documents_without_a_sync(case, document_length):
    logits, labels, ids, sizes = batch = case.batch()
    length = labels.shape[1]
    sequence_ids = (torch.arange(length, device="cuda") // document_length % 2).expand_as(labels)
    metric = case.metric()
    metric.update(*batch, sequence_ids=sequence_ids)
    with no_sync():
        metric.update(*batch, sequence_ids=sequence_ids)
    losses = reference_losses(logits, labels, shift_labels=True).roll(1, 1)
    tensors = [tensor.cpu() for tensor in (losses, labels, ids.view(len(ids), -1).expand_as(labels), sizes)]
    documents = [slice(max(start, 1), start + document_length) for start in range(0, length, document_length)]
    expected = sum(
        reference_sums(case.domains, *(tensor[:, document] for tensor in tensors), case.vocab_size)
        for document in documents
    )
    torch.testing.assert_close(metric.sums.cpu(), 2 * expected, rtol=1e-5, atol=0)


def head(dtype):
    """Hidden states, a weight and labels. The values are so few that their products are exact even in bfloat16."""
    hidden = torch.randint(-1, 2, (3, 70, 64), device="cuda").to(dtype)
    weight = torch.randint(-2, 3, (50_257, 64), device="cuda").to(dtype) / 4
    labels = torch.randint(len(weight), (3, 70), device="cuda")
    labels[:, 2::5] = -100
    return hidden, weight, labels


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("capped", [False, True])
def test_losses_from_hidden_states_match_float64(backend, dtype, autocast, capped):
    hidden, weight, labels = head(dtype)
    logits, options = hidden.double() @ weight.double().T, {}
    if capped:
        options = {"bias": weight[:, 0], "scale": 0.7, "softcap": 5.0}
        logits = 5 * torch.tanh(0.7 * (logits + weight[:, 0]) / 5)
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        losses = linear_token_losses(hidden, weight, labels, shift_labels=True, backend=backend, **options)
    assert losses.dtype == torch.float32
    expected = reference_losses(logits, labels, shift_labels=True)
    torch.testing.assert_close(losses.cpu().double(), expected, rtol=1e-5, atol=0)


def test_losses_from_hidden_states_never_wait_for_the_device(backend):
    hidden, weight, labels = head(torch.bfloat16)
    options = {"bias": weight[:, 0], "scale": 0.7, "softcap": 5.0, "shift_labels": True, "backend": backend}
    expected = linear_token_losses(hidden, weight, labels, **options)
    with no_sync():
        losses = linear_token_losses(hidden, weight, labels, **options)
    assert torch.equal(losses, expected)


def test_a_graph_replays_on_new_batches_and_after_a_reset(case):
    metric, inputs, batches = case.metric(), case.batch(), [case.batch() for _ in range(3)]
    expected = case.sums(*batches)  # which also compiles the kernels before the capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        metric.update(*inputs)
    for _ in range(2):
        for batch in batches:
            for tensor, values in zip(inputs, batch, strict=True):
                tensor.copy_(values)
            graph.replay()
        assert torch.equal(metric.sums, expected)
        metric.reset()


def test_an_update_runs_on_the_current_stream(case):
    metric, batch, stream = case.metric(), case.batch(), torch.cuda.Stream()
    expected, logits = case.sums(batch), torch.zeros_like(batch[0])
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)  # a launch on any other stream would find the logits still zero
        metric.update(logits.copy_(batch[0]), *batch[1:])
    stream.synchronize()
    assert torch.equal(metric.sums, expected)


def test_metrics_on_concurrent_streams_do_not_disturb_each_other(case):
    jobs = [(torch.cuda.Stream(), case.metric(), case.batch()) for _ in range(3)]
    expected = [case.sums(*[batch] * 10) for _, _, batch in jobs]
    torch.cuda.synchronize()
    for stream, _, _ in jobs:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)  # lets the launches queue up, and then overlap
    for stream, metric, batch in jobs * 10:
        with torch.cuda.stream(stream):
            metric.update(*batch)
    torch.cuda.synchronize()
    for (_, metric, _), sums in zip(jobs, expected, strict=True):
        assert torch.equal(metric.sums, sums)


def test_more_than_2_to_the_31_logits_are_read_rightly(backend):
    shape, vocab_size = (17, 1050), 128_256  # the last row starts past 2**31
    if torch.cuda.get_device_properties(0).total_memory < 7 * 2**30:
        pytest.skip("needs 7 GiB of GPU memory")
    logits = torch.zeros(*shape, vocab_size, dtype=torch.bfloat16, device="cuda")
    labels = torch.randint(vocab_size, shape, device="cuda")
    ids = torch.zeros_like(labels)
    logits[-1, -8:], ids[-1, -8:] = 3 * torch.randn(8, vocab_size, device="cuda"), 1
    metric = DomainCrossEntropy(["flat", "last"], backend=backend)
    metric.update(logits, labels, ids)
    flat, last = labels.numel() - 8, reference_losses(logits[-1, -8:], labels[-1, -8:]).sum().item()
    assert metric.sums[:2, Column.TOKENS].tolist() == [flat, 8]
    assert metric.sums[:2, Column.LOSS].tolist() == pytest.approx([flat * math.log(vocab_size), last], rel=3e-6)
