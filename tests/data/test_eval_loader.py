import pytest
from pytest import approx

from domainloss import DomainCrossEntropy, EvalLoader
from tests.data.test_mixture_loader import datasets, take
from tests.ranks import run_on_ranks
from tests.reference import tokens


def test_domains_take_turns_and_every_sample_comes_once():
    loader = EvalLoader(datasets(3, 0, 2), 2)
    assert take(loader) == [(0, 0), (2, 0), (0, 1), (2, 1), (0, 2)]
    assert (len(loader), loader.domains) == (3, ("a", "b", "c"))


def test_dropping_samples_is_refused():
    with pytest.raises(ValueError, match="drop_last"):
        EvalLoader(datasets(3), 2, drop_last=True)


def _evaluate(rank):
    samples = [{"logits": logits, "labels": labels} for logits, labels in zip(*tokens(*"ABB"), strict=True)]
    metric = DomainCrossEntropy(["a"])
    for batch in EvalLoader({"a": samples}, 2):
        metric.update(batch["logits"], batch["labels"], batch["domain"])
    return metric.report()["a"].loss, metric.report()["a"].tokens


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_every_sample_counts_once_on_any_number_of_ranks(ranks):
    assert run_on_ranks(ranks, _evaluate) == [(approx(0.924196, abs=1e-6), 3)] * ranks


def _without_labels(rank):
    with pytest.raises(ValueError, match="add 'labels'"):
        take(EvalLoader(datasets(5), 1), 1)
    return len(take(EvalLoader(datasets(4), 1)))


def test_padding_that_cannot_be_ignored_stops_every_rank():
    assert run_on_ranks(2, _without_labels) == [2, 2]
