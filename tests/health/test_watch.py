from unittest import mock

import pytest
import torch
import torch.distributed as dist

from domainloss import DomainCrossEntropy
from domainloss.health.watch import Watch, current_scale
from tests.host_syncs import HostSyncs
from tests.ranks import run_on_ranks
from tests.reference import tokens

pytestmark = pytest.mark.filterwarnings("ignore")


def _watched(rank):
    """The last rank reads an untrained token at step 11, and has a NaN in domain b at step 12."""
    model, watch, steps = torch.nn.Embedding(6, 4), Watch("warn"), []
    model.weight.data[4] = 0
    watch.start(model, torch.optim.SGD(model.parameters(), lr=0.1), 6, True)
    is_last = rank == dist.get_world_size() - 1
    for number in range(1, 13):
        ids = torch.tensor([[0, 4 if is_last and number == 11 else 1, 2, 4]])  # the last input affects no loss
        metric, is_broken = DomainCrossEntropy(["a", "b", "c"], backend="torch"), is_last and number == 12
        metric.update(*tokens("N" if is_broken else "A"), "ab"[is_last])
        with HostSyncs() as syncs, mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
            watch.see_batch({"input_ids": ids, "labels": ids}, number, share=True)
            watch.see_loss(torch.tensor(float("nan") if is_broken else 1.0))
            scalars = {"grad_norm": torch.tensor(1.0), "loss_scale": torch.tensor(8.0), "skipped": torch.tensor(False)}
            watch.end_step(number, local_sums=(metric._domains, metric.sums), **scalars)
        steps.append(([call.args[0].numel() for call in spy.call_args_list], len(syncs.places)))
    return steps[9], [(each.code, each.step, each.domain, each.evidence.get("ids")) for each in watch.findings]


def test_a_step_is_one_all_reduce_of_a_fixed_size_and_one_rank_s_findings_reach_all():
    first, *others = run_on_ranks(2, _watched) + run_on_ranks(3, _watched)
    (sizes, syncs), findings = first
    assert (len(sizes), syncs) == (1, 1)
    assert findings == [("untrained_embedding", 11, None, [4]), ("non_finite_loss", 12, "b", None)]
    assert others == [first] * 4


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="needs a GradScaler for the CPU")
def test_a_loss_scale_keeps_its_value_when_the_scaler_moves_on():
    scaler, weight = torch.amp.GradScaler("cpu", init_scale=8.0), torch.nn.Parameter(torch.ones(()))
    assert current_scale(scaler) == 8
    scaler.scale(weight * float("inf")).backward()
    before = current_scale(scaler)
    scaler.step(torch.optim.SGD([weight], lr=1))
    scaler.update()
    assert (before, current_scale(scaler)) == (8, 4)
