import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from domainloss import DomainCrossEntropy
from tests.reference import tokens


def test_a_packed_row_has_the_standard_error_of_its_documents():
    packed, apart = DomainCrossEntropy(["a"]), DomainCrossEntropy(["a"])
    packed.update(*tokens("AABBBABA"), "a", sequence_ids=torch.tensor([[0, 0, 1, 1, 1, 2, 2, 2]]))
    for document in ("AA", "BBB", "ABA"):
        apart.update(*tokens(document), "a")
    assert packed.report()["a"].sequences == 3
    assert packed.report()["a"].stderr == approx(apart.report()["a"].stderr, rel=1e-12)


@given(documents=st.lists(st.tuples(st.integers(1, 6), st.integers(0, 1)), min_size=1, max_size=8))
def test_with_shifted_labels_a_loss_belongs_to_the_document_that_is_predicted(documents):
    torch.manual_seed(0)
    lengths, domains = torch.tensor(documents).T
    numbers = torch.arange(len(documents)).repeat_interleave(lengths)
    losses, labels = torch.rand(len(numbers)), torch.zeros_like(numbers)
    packed, apart = DomainCrossEntropy(["a", "b"], shift_labels=True), DomainCrossEntropy(["a", "b"])
    packed.update_losses(losses, labels, domains[numbers], sequence_ids=numbers % 2)
    for number, domain in enumerate(domains.tolist()):
        own = losses[:-1][numbers[1:] == number]
        apart.update_losses(own, labels[: len(own)], "ab"[domain])
    torch.testing.assert_close(packed.sums, apart.sums, rtol=1e-12, atol=0)


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        (torch.zeros(1, 3).long(), ValueError, r"`sequence_ids` to have one value per label, shape \(1, 2\)"),
        (torch.zeros(1, 2), TypeError, "`sequence_ids` to have an integer dtype"),
        ([[0, 0]], TypeError, "`sequence_ids` to be a tensor"),
    ],
)
def test_bad_sequence_ids_are_named_and_change_nothing(ids, error, message):
    metric = DomainCrossEntropy(["a"])
    with pytest.raises(error, match=message):
        metric.update(*tokens("AB"), "a", sequence_ids=ids)
    assert not metric.update_called
    assert not metric.sums.any()
