"""A vocabulary that is split over real ranks, by hand or as a DTensor, through the functions and the metric."""

import math
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from domainloss import DomainCrossEntropy, linear_token_losses, token_losses
from domainloss.kernels import backends, sharding
from tests.kernels.reference import reference_logits, reference_losses, reference_sums
from tests.ranks import run_on_ranks

needs_dtensor = pytest.mark.skipif(torch.__version__ < "2.5", reason="DTensor is public from torch 2.5")
BACKENDS = ["torch", *["numba"] * bool(find_spec("numba")), *["triton"] * backends._has_recent_triton()]
VOCABULARY = 11


def batch(seed=0):
    torch.manual_seed(seed)
    labels = torch.randint(VOCABULARY, (3, 5))
    labels[1, 2] = -100
    return torch.randn(3, 5, 4), torch.randn(VOCABULARY, 4), torch.randn(VOCABULARY), labels


def assert_right(found, logits, labels, **options):
    expected = reference_losses(logits, labels, **options)
    torch.testing.assert_close(found.double(), expected, rtol=1e-5, atol=0, equal_nan=True)


def _uneven_slices(rank, backend):
    hidden, weight, bias, labels = batch()
    labels[0, 1:] = torch.tensor([VOCABULARY, -1, 2**63 - 1, -(2**63)])
    bias[:2] = -math.inf
    hidden[2, 0, 0] = math.nan
    options = {"backend": backend, "vocab_group": dist.group.WORLD, "shift_labels": True}
    results = []
    for edges in [(0, 2, 10, 11), (0, 0, 4, 11), (0, 11, 11, 11)]:
        own = slice(*edges[rank : rank + 2])
        logits = (hidden @ weight.T + bias).bfloat16()
        results.append(token_losses(logits[..., own], labels, **options))
        assert_right(results[-1], logits, labels, shift_labels=True)
        for head in ({}, {"scale": 0.5, "softcap": 2.0}):
            results.append(linear_token_losses(hidden, weight[own], labels, bias=bias[own], **head, **options))
            assert_right(results[-1], reference_logits(hidden, weight, bias, **head), labels, shift_labels=True)
    strided = logits[None].expand(2, -1, -1, -1).transpose(0, 1), labels[:, None].expand(-1, 2, -1)
    assert_right(token_losses(strided[0][..., own], strided[1], **options), *strided, shift_labels=True)
    assert not token_losses(logits[..., own], torch.full_like(labels, -100), **options).any()
    assert token_losses(logits[:0, :, own], labels[:0], **options).shape == (0, 5)
    return torch.stack(results).view(torch.int32).tolist()


@pytest.mark.parametrize("backend", BACKENDS)
def test_uneven_and_empty_slices_give_every_rank_the_whole_losses(backend):
    if backend == "triton" and torch.cuda.is_available():
        pytest.skip("Triton is compiling for a GPU")
    first, *others = run_on_ranks(3, _uneven_slices, backend)
    assert others == [first, first]


def _numbers_sent(rank):
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        for width in (5, 5000):
            token_losses(torch.zeros(100, width), torch.zeros(100).long(), vocab_group=dist.group.WORLD)
    return [call.args[0].numel() for call in spy.call_args_list]


def test_ranks_exchange_a_few_numbers_per_token_whatever_the_vocabulary():
    assert run_on_ranks(2, _numbers_sent) == [[8, 1024] * 2] * 2


def _other_tokens(rank):
    group = dist.group.WORLD
    with pytest.raises(ValueError, match=r"ranks \[0, 1\] split the vocabulary, but have \[2, 3\] labels"):
        token_losses(torch.zeros(2 + rank, 4), torch.zeros(2 + rank).long(), vocab_group=group)
    moved = torch.zeros(3, 4), torch.tensor([-100, 1, 2]).roll(rank)
    # As on a GPU, where only the first call may wait for the device.
    with mock.patch.object(sharding, "_reads_for_free", return_value=False):
        with pytest.raises(ValueError, match="different labels"):
            token_losses(*moved, vocab_group=group)
        assert token_losses(moved[0], torch.arange(3), vocab_group=group).isfinite().all()
        return token_losses(*moved, vocab_group=group).isnan().all().item()


def test_ranks_with_other_tokens_all_raise_or_all_get_nan():
    assert run_on_ranks(2, _other_tokens) == [True, True]


def expected_sums(seeds):
    """Of one batch for each seed, with shifted labels and packed rows."""
    total = 0
    for seed in seeds:
        hidden, *_, labels = batch(seed)
        losses = reference_losses(reference_logits(hidden, *batch()[1:3]), labels, shift_labels=True)
        total += reference_sums(2, losses, labels, labels % 2, None, None, -100, True, labels // 4)
    return total


def assert_counted_once(feed, source, labels, seeds, **options):
    metric = DomainCrossEntropy(["a", "b"], shift_labels=True, **options)
    getattr(metric, feed)(source, labels, labels % 2, sequence_ids=labels // 4)
    with metric.sync_context():
        torch.testing.assert_close(metric.sums, expected_sums(seeds), rtol=1e-5, atol=0)


def _groups(rank):
    tensor = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
    data = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
    (hidden, *_, labels), (weight, bias) = batch(rank // 2), (each.split(7)[rank % 2] for each in batch()[1:3])
    losses = linear_token_losses(hidden, weight, labels, bias=bias, shift_labels=True, vocab_group=tensor)
    assert_counted_once("update_losses", losses.clone(), labels, [0, 1], process_group=data)
    assert_counted_once("update_losses", losses, labels, [0, 1], process_group=data)
    assert_counted_once("update_losses", losses[:], labels, [0, 1])  # the group was forgotten
    assert_counted_once("update_losses", losses, labels, [rank // 2], process_group=tensor)
    own_rows = slice(rank % 2, None, 2)
    assert_counted_once("update_losses", losses[own_rows], labels[own_rows], [0, 1])
    with torch.inference_mode():
        losses = linear_token_losses(hidden, weight, labels, bias=bias, shift_labels=True, vocab_group=tensor)
        assert_counted_once("update_losses", losses[None], labels[None], [0, 1])


def test_data_parallel_2_by_tensor_parallel_2_counts_each_token_once():
    run_on_ranks(4, _groups)


def _dtensors(rank):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh

    mesh, copy = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor")), Replicate()
    peers, shifted = mesh["tensor"], {"shift_labels": True}
    (hidden, *_, labels), (weight, bias) = batch(rank // 2), batch()[1:3]
    logits = hidden @ weight.T + bias

    # Each pair of ranks has tokens of its own.
    for placement in (copy, Shard(0), Shard(1), Shard(2), Shard(-1)):
        placed = distribute_tensor(logits, peers, [placement])
        for options in ({}, {"process_group": mesh.get_group("data")}):
            assert_counted_once("update", placed, labels, [0, 1], **options)
        assert_counted_once("update_losses", token_losses(placed, labels, **shifted), labels, [0, 1])
    losses = token_losses(logits, labels, **shifted)
    for placed in (distribute_tensor(losses, peers, [Shard(1)]), DTensor.from_local(losses / 2, peers, [Partial()])):
        assert_counted_once("update_losses", placed, labels, [0, 1])
    for head_mesh, placements, states in [
        (peers, [Shard(0)], hidden),
        (peers, [Shard(0)], distribute_tensor(hidden, peers, [copy])),
        (peers, [Shard(0)], distribute_tensor(hidden, peers, [Shard(1)])),
        (peers, [copy], distribute_tensor(hidden, peers, [Shard(1)])),
        (mesh, [copy, Shard(0)], hidden),
    ]:
        head = [torch.nn.Parameter(distribute_tensor(each, head_mesh, placements)) for each in (weight, bias)]
        losses = linear_token_losses(states, head[0], labels, bias=head[1], **shifted)
        assert_right(losses.to_local(), logits, labels, **shifted)
        assert_counted_once("update_losses", losses, labels, [0, 1])

    # All four ranks share one batch.
    hidden, _, _, labels = batch()
    placed = distribute_tensor(hidden @ weight.T + bias, mesh, [Shard(0), Shard(2)])
    assert_counted_once("update", placed, labels, [0])
    states, head = distribute_tensor(hidden, mesh, [Shard(0), copy]), distribute_tensor(weight, mesh, [copy, Shard(0)])
    losses = linear_token_losses(states, head, distribute_tensor(labels, mesh, [Shard(0), copy]), bias=bias, **shifted)
    assert_counted_once("update_losses", losses, labels, [0])

    metric = DomainCrossEntropy(["a"], **shifted)
    assert metric(placed, labels, "a")["a"].item() == pytest.approx(losses.to_local().sum() / 11)
    assert metric.report()["a"].tokens == 11
    metric.update(placed, torch.full_like(labels, VOCABULARY), "a")
    with pytest.raises(ValueError, match=r"`labels` .* 12 scored token"):
        metric.report()


@needs_dtensor
def test_dtensors_of_any_readable_placement_count_each_token_once():
    run_on_ranks(4, _dtensors)


def _parallel_head(rank):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    mesh, (hidden, weight, bias, labels) = init_device_mesh("cpu", (2,)), batch()
    for layout in (Shard(-1), Replicate()):
        head = torch.nn.Linear(4, VOCABULARY)
        head.load_state_dict({"weight": weight, "bias": bias})
        parallelize_module(head, mesh, ColwiseParallel(output_layouts=layout, use_local_output=False))
        logits, states = head(hidden), distribute_tensor(hidden, mesh, [Shard(1)])
        with torch.inference_mode():
            assert_counted_once("update", logits, labels, [0])
            losses = linear_token_losses(states, head.weight, labels, bias=head.bias, shift_labels=True)
            assert_counted_once("update_losses", losses, labels, [0])
        losses = torch.compile(token_losses, backend="eager")(logits, labels, shift_labels=True)
        assert_counted_once("update_losses", losses, labels, [0])


@needs_dtensor
def test_a_tensor_parallel_head_is_scored_in_inference_mode_and_compiled():
    run_on_ranks(2, _parallel_head)


def _refusals(rank):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh

    mesh, square = init_device_mesh("cpu", (2,)), init_device_mesh("cpu", (2, 1))
    values, labels = torch.zeros(2, 2), torch.tensor([0, 1])

    def placed(*placements):
        return DTensor.from_local(values, mesh if len(placements) == 1 else square, placements)

    calls = {
        "logits is a DTensor placed as .*Partial": lambda: token_losses(placed(Partial()), labels),
        "logits .* not several": lambda: token_losses(placed(Shard(1), Shard(1)), labels),
        "vocab_group was given": lambda: token_losses(placed(Shard(1)), labels, vocab_group=mesh.get_group()),
        "weight .* expected Replicate.. or Shard.0.": lambda: linear_token_losses(values, placed(Partial()), labels),
        "hidden .* over tokens": lambda: linear_token_losses(placed(Shard(1)), torch.zeros(3, 4), labels),
        "unknown whether": lambda: linear_token_losses(values, placed(Replicate()), labels),
        "weight is on": lambda: linear_token_losses(placed(Replicate()), placed(Shard(0), Replicate()), labels),
        "as under FSDP": lambda: linear_token_losses(values, placed(Shard(0)), labels + rank),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
    return type(token_losses(placed(Replicate()), labels))


@needs_dtensor
def test_a_placement_that_cannot_be_read_is_named_and_replicated_logits_give_a_plain_tensor():
    assert run_on_ranks(2, _refusals) == [torch.Tensor] * 2
