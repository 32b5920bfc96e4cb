import json
import math
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from domainloss.health import Step, check_batch, check_model, check_steps

NAN = math.nan


def codes(findings):
    return [finding.code for finding in findings]


@pytest.mark.parametrize(
    ("ids", "labels", "options", "expected"),
    [
        ([5, 6, 7], [5, -100, -100], {}, ["no_supervised_tokens"]),
        ([5, 6, 7], [5, -100, -100], {"shift_labels": False}, []),
        ([0, 1, 2, 3], [1, 2, 3, -100], {}, ["labels_already_shifted"]),
        ([0, 1, 2, 3], [1, 2, 3, -100], {"shift_labels": False}, []),
        ([1, 1, 1, 1], [1, 1, 1, 1], {}, []),
        ([0, 1], [0, 4], {"vocab_size": 4}, ["label_out_of_range"]),
        ([0, 1], [0, -1], {}, ["label_out_of_range"]),
        ([0, 1], [0, 3], {"vocab_size": 4}, []),
    ],
)
def test_batches(ids, labels, options, expected):
    assert codes(check_batch(torch.tensor([ids]), torch.tensor([labels]), **options)) == expected


@pytest.mark.parametrize(
    ("ids", "mask", "expected"),
    [([0, 3, 1], [1, 1, 1], [[3]]), ([0, 2, 1], [1, 1, 1], []), ([3, 2, 1], [0, 1, 1], []), ([0, 1, 3], [1, 1, 1], [])],
)
def test_an_untrained_embedding_counts_only_where_it_reaches_the_loss(ids, mask, expected):
    ids, embedding = torch.tensor([ids]), torch.tensor([[1.0], [1.0], [1.0], [1e-12]])
    findings = check_batch(ids, ids, embedding=embedding, attention_mask=torch.tensor([mask]))
    assert [finding.evidence["ids"] for finding in findings] == expected


@pytest.mark.parametrize(
    ("dtype", "optimizer", "options", "expected"),
    [
        (torch.float16, torch.optim.AdamW, {}, ["fp16_adam_epsilon"]),
        (torch.float16, torch.optim.AdamW, {"eps": 1e-4}, []),
        (torch.float16, torch.optim.SGD, {"lr": 0.1}, []),
        (torch.bfloat16, torch.optim.AdamW, {}, []),
    ],
)
def test_only_adam_with_a_vanishing_epsilon_is_named(dtype, optimizer, options, expected):
    model = torch.nn.Linear(2, 2).to(dtype)
    optimizer = optimizer(model.parameters(), **options)
    assert codes(check_model(model, optimizer)) == expected
    assert check_model(model.requires_grad_(False), optimizer) == []


@pytest.mark.parametrize("value", [NAN, math.inf, -math.inf])
def test_a_non_finite_weight_is_located(value):
    model = torch.nn.Linear(2, 2)
    model.bias.data[1] = value
    (finding,) = check_model(model)
    assert (finding.code, finding.evidence) == ("non_finite_weights", {"values": 1, "tensors": 1, "first": "bias"})


def test_raw_nans_are_counted_and_the_first_is_named():
    (finding,) = check_steps([2.0, NAN, NAN, NAN])
    assert (finding.code, finding.step, finding.evidence) == ("non_finite_loss", 2, {"count": 3, "total": 4})


def test_a_huge_first_loss_is_traced_to_one_healthy_step():
    steps = [Step(loss, learning_rate=0.0) for loss in (121486.8, 0, 0)]
    hidden, skipped = check_steps(steps, logged=True, interval=10, accumulation=8)
    assert codes([hidden, skipped]) == ["hidden_nan", "steps_skipped"]
    assert (hidden.evidence["finite_steps"], hidden.evidence["fitted_loss"]) == (1, approx(1.45, abs=0.005))
    assert hidden.step == 2


def noisy(count, seed=0):
    noise = random.Random(seed)
    return [(1 + 9 * math.exp(-step / 30)) * noise.uniform(0.5, 1.5) for step in range(count)]


@pytest.mark.parametrize(
    ("steps", "options", "expected"),
    [
        ([Step(loss, grad_norm=NAN) for loss in (9.68, 0, 0)], {"logged": True}, ["hidden_nan"]),
        ([Step(0, grad_norm=0)] * 3, {"logged": True}, ["no_supervised_tokens"]),
        ([0, 0, 0], {"logged": True}, ["zero_loss"]),
        ([2.0, 0, 1.9], {"logged": True}, ["zero_loss"]),
        ([Step(loss, grad_norm=loss) for loss in (1, 0.1, 0.001, 0, 0)], {"logged": True}, []),
        ([Step(2.0, tokens=9), Step(NAN, tokens=0)], {}, ["no_supervised_tokens"]),
        ([10.375] * 30, {"vocab_size": 32_000}, ["uniform_predictions"]),
        ([10.375] * 30, {}, ["uniform_predictions"]),
        ([10.375] * 30, {"vocab_size": 128_000}, []),
        ([10.375] * 30 + [9, 8], {"vocab_size": 32_000}, []),
        ([Step(2.0, loss_scale=2.0**power) for power in range(16, -1, -1)], {}, ["loss_scale_collapse"]),
        (
            [
                Step(2.0, loss_scale=2.0 ** max(13, 16 - i), skipped=i < 3, grad_norm=NAN if i < 3 else 1)
                for i in range(50)
            ],
            {},
            [],
        ),
        ([Step(2.0, loss_scale=1.0)] * 9, {}, []),
        ([Step(2.0, skipped=True)] * 30, {}, ["steps_skipped"]),
        ([Step(2.0, learning_rate=rate) for rate in (0, 0, 1e-6)], {}, []),
        ([Step(2.0, grad_norm=norm) for norm in (1.7, 1.6, 866, 1.8)], {}, ["gradient_spike"]),
        ([Step(2.0, grad_norm=NAN)] * 3, {"logged": True}, ["non_finite_gradients"]),
        ([80, 79, 78], {}, ["huge_loss"]),
        ([8.9, 8.0], {"pretrained": True}, ["high_first_loss"]),
        (noisy(300), {"vocab_size": 32_000}, []),
    ],
)
def test_series(steps, options, expected):
    assert codes(check_steps(steps, **options)) == expected


def test_jumps_are_split_between_few_tokens_and_the_mix_of_domains():
    noise = random.Random(0)
    mixed = [Step(1 + 4 * (i % 2) + noise.gauss(0, 0.1), domain_tokens={"ab"[i % 2]: 50}) for i in range(60)]
    few = [
        Step(noise.uniform(0.1, 12), tokens=1) if i % 4 == 0 else Step(noise.gauss(2, 0.1), tokens=99)
        for i in range(60)
    ]
    for steps, key in [(mixed, "explained_by_domains"), (few, "explained_by_few_tokens")]:
        (finding,) = check_steps(steps)
        assert (finding.code, finding.evidence[key]) == ("jumpy_loss", approx(1, abs=0.02))
    unexplained = [Step(loss, domain_tokens={noise.choice("ab"): 50}) for loss in noisy(300)]
    assert check_steps(unexplained) == []


NUMBERS = st.none() | st.floats(min_value=-1e300, max_value=1e300) | st.sampled_from([0.0, NAN, math.inf, 1e5, 2.0])
STEPS = st.builds(Step, loss=NUMBERS, grad_norm=NUMBERS, loss_scale=NUMBERS, tokens=st.none() | st.integers(0, 9))


@given(st.lists(STEPS, max_size=30), st.booleans(), st.integers(1, 1000), st.integers(1, 1000))
def test_any_series_gives_strict_json_and_never_hides_a_nan(steps, logged, interval, accumulation):
    findings = check_steps(steps, logged=logged, interval=interval, accumulation=accumulation)
    json.dumps([finding.to_dict() for finding in findings], allow_nan=False)
    broken = any(step.loss is not None and not math.isfinite(step.loss) and step.tokens != 0 for step in steps)
    assert ("non_finite_loss" in codes(findings)) == broken
