import pytest
import torch
import torch.distributed as dist
from pytest import approx

from domainloss import DomainCrossEntropy
from tests.ranks import counted_collectives, run_on_ranks
from tests.reference import LN2, LN4, tokens


def _uneven_ranks(rank):
    metric = DomainCrossEntropy(["a", "b", *map(str, range(100))])
    if rank < 2:
        metric.update(*tokens("AB"[rank]), "ab"[rank])
    with counted_collectives() as collectives:
        first = {name: value.item() for name, value in metric.compute().items()}
    if rank == 0:
        metric.update(*tokens("A"), "a")
    again = metric.report()["a"].tokens
    with metric.sync_context():
        synced = metric.report()["a"].tokens
    return first, collectives(), again, synced, metric.report()["a"].tokens


def test_all_ranks_report_the_same_from_one_collective_even_without_an_update():
    assert run_on_ranks(3, _uneven_ranks) == [({"a": approx(LN4), "b": approx(LN2)}, 1, 2, 2, 2)] * 3


def _bad_label_on_one_rank(rank):
    metric = DomainCrossEntropy(["a"])
    metric(torch.zeros(1, 1, 4), torch.tensor([[4 * rank]]), "a")
    with pytest.raises(ValueError, match="labels") as error:
        metric.compute()
    return str(error.value)


def test_a_bad_label_on_one_rank_raises_on_all():
    first, second = run_on_ranks(2, _bad_label_on_one_rank)
    assert first == second


def _settings(rank):
    groups = [dist.new_group([0, 1]), dist.new_group([2])]
    counts = []
    for options in ({"process_group": groups[rank // 2]}, {"sync_on_compute": False}):
        metric = DomainCrossEntropy(["a"], **options)
        metric.update(*tokens("A"), "a")
        counts.append(metric.report()["a"].tokens)
    return counts, sorted(DomainCrossEntropy(["a", "b", "c"], dist_sync_on_step=True)(*tokens("A"), "abc"[rank]))


def test_torchmetrics_settings_choose_the_ranks():
    assert run_on_ranks(3, _settings) == [([tokens, 1], ["a", "b", "c"]) for tokens in (2, 2, 1)]
