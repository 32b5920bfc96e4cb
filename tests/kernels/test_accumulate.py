import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from domainloss.kernels.layout import Column, Fault
from tests.kernels.conftest import accumulate
from tests.kernels.reference import reference_sums


def assert_right(target, domains, losses, labels, ids, num_bytes=None, vocab_size=None, **options):
    found = target.sums(domains, losses, labels, ids, num_bytes, vocab_size, **options)
    expected = reference_sums(domains, losses, labels, ids, num_bytes, vocab_size, **options)
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=0)


@settings(max_examples=30)
@given(data=st.data())
def test_any_batch_matches_float64(target, data):
    def pick(*options):
        return data.draw(st.sampled_from(options))

    def integers(low, high):
        values = torch.randint(low, high, (rows, length)).to(pick(torch.int64, torch.int32, torch.int8))
        return pick(values, values.t().contiguous().t(), values[:, :1].expand(rows, length))

    rows, length, domains = pick(3, 1, 0, 35), pick(5, 2, 1, 0, 40), pick(2, 1, 3)
    torch.manual_seed(data.draw(st.integers(0, 999)))
    losses = 10 * torch.rand(length, rows, dtype=torch.float64).t()
    losses[torch.rand(rows, length) < 0.1] = pick(math.nan, math.inf, -math.inf)
    losses = losses.to(pick(torch.float32, torch.bfloat16, torch.float16, torch.float64))
    batch = losses, integers(-2, 9), integers(-1, domains + 1), pick(integers(-1, 9), None)
    options = {"ignore_index": pick(-2, 3), "shift_labels": pick(False, True)}
    assert_right(target, domains, *batch, pick(8, None), sequence_ids=pick(None, integers(0, 2)), **options)


@pytest.mark.parametrize("shape", [(2, 2100), (20, 70)])
@pytest.mark.parametrize("shift_labels", [False, True])
def test_each_run_of_sequence_ids_is_a_sequence_wherever_it_starts_and_ends(target, shape, shift_labels):
    starts = torch.rand(shape) < 4 / shape[1]
    starts[0, 31:35] = starts[0, 1023:1026] = starts[0, -1] = True
    runs = starts.cumsum(1)
    labels = torch.randint(9, shape).masked_fill(torch.rand(shape) < 0.2, -100)
    ids = (runs + (torch.rand(shape) < 0.02)) % 3
    options = {
        "sequence_ids": runs % 2 * 2**32,
        "shift_labels": shift_labels,
    }  # ids come back, and differ in a high bit
    assert_right(target, 3, torch.rand(shape), labels, ids, torch.randint(5, shape), 9, **options)


@pytest.mark.parametrize("shape", [(2, 2100), (70, 33)])
@pytest.mark.parametrize("per_row", [False, True])
def test_a_domain_is_one_sequence_in_each_row_however_it_is_scattered(target, shape, per_row):
    ids = torch.randint(3, shape)
    ids = ids[:, :1].expand(shape) if per_row else ids
    assert_right(target, 3, torch.rand(shape), torch.randint(9, shape), ids, torch.randint(5, shape), 9)


def test_a_shifted_token_takes_the_domain_and_bytes_of_its_target(target):
    losses, labels = torch.tensor([[1.0, 2.0, math.nan]]), torch.tensor([[-7, 1, 1]])
    sums = target.sums(2, losses, labels, torch.tensor([[9, 0, 1]]), torch.tensor([[-1, 3, 4]]), shift_labels=True)
    assert sums[:, Column.LOSS].tolist() == [1, 2, 0]
    assert sums[:, Column.BYTES].tolist() == [3, 4, 0]
    assert not sums[2].any()


def test_nothing_under_an_ignored_label_counts(target):
    junk = torch.tensor([[-5, 99, 0]])
    sums = target.sums(2, torch.full((1, 3), math.nan), torch.full((1, 3), -100), junk, junk, start=2.0)
    assert (sums == 2).all()


def test_a_token_counts_under_its_first_fault_alone(target):
    labels, ids = torch.tensor([[4, -1, 2**32, 0, 0, 0]]), torch.tensor([[2, 0, 0, 2, 2**32, 0]])
    sums = target.sums(2, torch.ones(1, 6), labels, ids, torch.full((1, 6), -1), vocab_size=4)
    assert sums[2, [Fault.LABEL, Fault.DOMAIN_ID, Fault.NUM_BYTES]].tolist() == [3, 2, 1]
    assert sums.sum() == 6


def test_unsigned_bytes_are_not_mistaken_for_the_ignore_index(target):
    values = torch.tensor([[156, 200]], dtype=torch.uint8)
    assert_right(target, 1, torch.ones(1, 2), values, torch.zeros_like(values), values, 300)


def test_a_huge_loss_leaves_other_domains_exact(target):
    ids = torch.tensor([[0, 1, 1]])
    assert_right(target, 2, torch.tensor([[3e38, 1e-9, 2e-9]]), ids, ids)


def test_many_domains_match_float64(target):
    # The interpreter runs each program in Python, and more domains take more of them.
    domains = 130 if (target.backend, target.device) == ("triton", "cpu") else 10_000
    ids = torch.randint(domains, (20, 30))
    ids[0, 0] = domains - 1
    assert_right(target, domains, torch.rand(20, 30), ids, ids)


@pytest.mark.parametrize("made_in_inference", [False, True])
@pytest.mark.parametrize("used_in_inference", [False, True])
def test_sums_grow_in_place_in_any_grad_mode(target, made_in_inference, used_in_inference):
    with torch.inference_mode(made_in_inference):
        sums = torch.zeros(2, 9, dtype=torch.float64, device=target.device)
    losses = torch.ones(1, 3, device=target.device, requires_grad=True)
    zeros = torch.zeros(1, 3, dtype=torch.long, device=target.device)
    options = {"vocab_size": 1, "ignore_index": -100, "shift_labels": False, "backend": target.backend}
    with torch.inference_mode(used_in_inference):
        for _ in range(2):
            accumulate(sums, losses, zeros, zeros, None, **options)
    assert sums[0].tolist() == [6, 6, 2, 0, 18, 18, 18, 0, 0]
    assert not sums.requires_grad


@pytest.mark.parametrize("stride", [(2**30 + 1, 1), (1, 2**30 + 1)])
def test_offsets_past_2_to_the_31_are_read_rightly(target, stride):
    values = torch.empty(2**31 + 9, dtype=torch.int8, device=target.device).as_strided((3, 3), stride)
    values.copy_(torch.arange(9).view(3, 3) // 4)
    assert_right(target, 3, torch.rand(3, 3), values, values, values)
