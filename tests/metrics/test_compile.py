import pytest
import torch

from domainloss import DomainCrossEntropy, token_losses

pytest.importorskip("torch", minversion="2.4")

from torch._dynamo.testing import CompileCounterWithBackend

DOMAINS = ["web", "code", "rare"]
SHAPES = [(2 + step % 5, 3 + step % 7, 11 + step % 4) for step in range(30)]


@pytest.fixture(autouse=True)
def _fresh():
    torch._dynamo.reset()
    torch.manual_seed(0)


def batch(rows, length, vocab_size):
    labels = torch.randint(vocab_size, (rows, length))
    labels[0, 1] = -100
    return torch.randn(rows, length, vocab_size, dtype=torch.bfloat16, requires_grad=True), labels


IDS = {
    "by row": lambda labels: torch.randint(3, labels.shape[:1]),
    "by token": lambda labels: torch.randint(3, labels.shape),
    "one name": lambda labels: "code",
}


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_compiled_token_losses_are_the_eager_ones_for_every_shape(backend):
    def losses(logits, labels):
        return token_losses(logits[:, :-1], labels[:, 1:], backend=backend)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(losses, fullgraph=True, backend=counter)
    for shape in SHAPES:
        logits, labels = batch(*shape)
        labels[1, 1] = shape[-1]
        found = compiled(logits, labels)
        torch.testing.assert_close(found, losses(logits, labels), rtol=0, atol=0, equal_nan=True)
        assert not found.requires_grad
    assert 1 <= counter.frame_count <= 2


@pytest.mark.parametrize(
    ("compiler", "ids", "shift_labels"),
    [("inductor", "by row", True), ("aot_eager", "by token", False), ("aot_eager", "one name", True)],
)
def test_a_compiled_update_is_the_eager_one_across_shapes_reports_and_resets(compiler, ids, shift_labels):
    eager, metric = (DomainCrossEntropy(DOMAINS, shift_labels=shift_labels) for _ in range(2))
    counter = CompileCounterWithBackend(compiler)
    update = torch.compile(metric.update, fullgraph=True, backend=counter)
    for step, shape in enumerate(SHAPES):
        logits, labels = batch(*shape)
        arguments = logits, labels, IDS[ids](labels), labels % 4
        update(*arguments)
        eager.update(*arguments)
        assert metric.update_called
        assert metric.report() == eager.report()
        if step % 4 == 3:
            metric.reset()
            eager.reset()
    assert 1 <= counter.frame_count <= 2


def test_metrics_share_a_compiled_step_and_keep_their_own_sums():
    counter = CompileCounterWithBackend("aot_eager")

    @torch.compile(fullgraph=True, backend=counter)
    def step(metric, logits, labels, ids):
        metric.update(logits, labels, ids)
        metric.update_losses(token_losses(logits, labels), labels, ids)
        return logits.float().square().sum()

    for _ in range(12):
        metric, eager = DomainCrossEntropy(DOMAINS), DomainCrossEntropy(DOMAINS)
        (logits, labels), ids = batch(4, 5, 11), torch.randint(3, (4,))
        step(metric, logits, labels, ids).backward()
        eager.update(logits, labels, ids)
        assert metric.report() == eager.report() + eager.report()
        assert torch.equal(logits.grad, 2 * logits)
    assert counter.frame_count == 1


def test_a_bad_label_in_a_compiled_update_raises_at_the_report():
    metric, (logits, labels) = DomainCrossEntropy(DOMAINS), batch(2, 3, 5)
    labels[1, 2] = 5
    torch.compile(metric.update, fullgraph=True, backend="aot_eager")(logits, labels, ["web", "rare"])
    with pytest.raises(ValueError, match="1 scored token"):
        metric.report()
