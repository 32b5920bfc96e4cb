import copy
import io
import math
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from torch.utils._python_dispatch import TorchDispatchMode
from torchmetrics import MetricCollection

from domainloss import DomainCrossEntropy, DomainLossWarning, token_losses
from tests import reference
from tests.reference import LN2, LN4, tokens


def measured(*rows, ids, domains=("a", "b"), **options):
    metric = DomainCrossEntropy(domains, **options)
    metric.update(*tokens(*rows), ids)
    return metric


def test_an_absent_domain_has_no_data():
    metric = measured("AAA", "AAA", ids=["book", "book"], domains=["book", "github"])
    report = metric.report()
    assert metric.compute() == {"book": approx(1.386294, abs=1e-6)}
    assert (report["book"].tokens, report["book"].sequences) == (6, 2)
    assert (report["github"].status, report["github"].loss, report["github"].tokens) == ("no_data", None, 0)


def test_without_an_update_nothing_raises_or_warns():
    metric = DomainCrossEntropy(["a", "b"])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert metric.compute() == {}
    report = metric.report()
    assert (report.overall.status, report.macro, report.worst) == ("no_data", None, None)


def test_batches_are_weighted_by_their_tokens():
    metric = measured("A", ids="a")
    metric.update(*tokens("BBB"), "a")
    assert metric.report()["a"].loss == approx(0.866434, abs=1e-6)


def test_a_packed_row_is_split_by_token():
    report = measured("AABB", ids=torch.tensor([[0, 0, 1, 1]])).report()
    assert [report[name].loss for name in "ab"] == approx([LN4, LN2])
    assert report.overall.sequences == 2


def test_a_shifted_token_takes_the_domain_and_bytes_of_its_target():
    metric = DomainCrossEntropy(["a", "b"], shift_labels=True)
    metric.update(*tokens("ABN"), torch.tensor([[7, 0, 1]]), num_bytes=torch.tensor([[9, 4, 1]]))
    report = metric.report()
    assert [report[name].loss for name in "ab"] == approx([LN4, LN2])
    assert [report[name].bits_per_byte for name in "ab"] == approx([0.5, 1.0])


def test_nothing_under_an_ignored_label_counts():
    assert measured("nA", ids=torch.tensor([[99, 0]])).report()["a"].loss == approx(LN4)


def test_a_real_nan_stays_in_its_domain_and_warns_once():
    metric = measured("N", "A", ids=["a", "b"])
    with pytest.warns(DomainLossWarning, match="'a' has a non-finite loss") as caught:
        values = [metric.compute() for _ in range(5)][-1]
    report = metric.report()
    assert len(caught) == 1
    assert values["a"].isnan()
    assert values["b"] == approx(LN4)
    assert (report["a"].status, report["a"].non_finite_tokens, report.worst) == ("non_finite", 1, "a")
    assert math.isnan(report.overall.loss)
    assert math.isnan(report.macro)


def test_masked_logits_before_the_label_give_zero():
    metric = DomainCrossEntropy(["a"])
    metric.update(torch.tensor([[[-math.inf] * 5000 + [0.0]]]), torch.tensor([[5000]]), "a")
    assert metric.report()["a"].loss == 0


@pytest.mark.parametrize(
    ("label", "domain_id", "size", "cause"),
    [(4, 0, 1, "labels"), (-1, 0, 1, "labels"), (0, 2, 1, "domain_ids"), (0, -1, 1, "domain_ids"), (0, 0, -1, "bytes")],
)
def test_a_value_out_of_range_raises_until_reset(label, domain_id, size, cause):
    metric = DomainCrossEntropy(["a", "b"])
    metric.update(torch.zeros(1, 1, 4), torch.tensor([[label]]), torch.tensor([domain_id]), torch.tensor([[size]]))
    for read in (metric.compute, metric.report):
        with pytest.raises(ValueError, match=f"{cause}.*out of range"):
            read()
    metric.reset()
    assert metric.compute() == {}


LOGITS, LABELS = tokens("AB", "AB")


@pytest.mark.parametrize("call", ["update", "forward"])
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((LOGITS, LABELS, "c4"), ValueError, "unknown domain 'c4'.*Did you mean 'c4-rp'"),
        ((LOGITS, LABELS, ["c4-rp", "c4"]), ValueError, "unknown domain 'c4'"),
        ((LOGITS, LABELS, [0]), ValueError, "one id per row"),
        ((LOGITS.flatten(0, 1), LABELS.flatten(), [0, 1]), ValueError, "not flattened"),
        ((LOGITS, LABELS, torch.zeros(2)), TypeError, "integer dtype"),
        ((LOGITS, LABELS, [0.0, 1.0]), TypeError, "integer"),
        ((LOGITS, LABELS, None), TypeError, "domain_ids"),
        ((LOGITS, LABELS[:1], "cc"), ValueError, "labels"),
        ((LOGITS, LABELS.float(), "cc"), TypeError, "labels"),
        ((LOGITS, LABELS, "cc", torch.ones(2, dtype=torch.long)), ValueError, "num_bytes"),
    ],
)
def test_bad_input_raises_at_once_and_loses_nothing(call, arguments, error, message):
    metric = measured("AB", ids="cc", domains=["cc", "c4-rp"])
    before = metric.report()
    with pytest.raises(error, match=message):
        getattr(metric, call)(*arguments)
    assert (metric.report(), metric.update_count) == (before, 1)


@pytest.mark.parametrize(
    ("domains", "message"),
    [
        ("cc", "list of names"),
        ({"a", "b"}, "list of names"),
        ([], "at least one"),
        (["a", "a"], "twice"),
        (["a", ""], "non-empty"),
        ([0, 1], "strings"),
        (["code/c/old", "code"], "roll-up"),
        (map(str, range(10**12)), "at most 10,000"),
    ],
)
def test_bad_names_are_refused(domains, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DomainCrossEntropy(domains)


@pytest.mark.parametrize(
    "ids", [[1, 0], ["b", "a"], ("b", 0), np.array([1, 0]), np.array(["b", "a"]), torch.tensor([[1], [0]]).byte()]
)
def test_every_form_of_row_ids_means_the_same(ids):
    assert measured("AA", "BB", ids=ids).compute() == {"a": approx(LN2), "b": approx(LN4)}


@pytest.mark.parametrize("cast", [lambda m: m.to(torch.bfloat16), lambda m: m.half(), lambda m: m.type(torch.float16)])
def test_casting_a_parent_changes_nothing(cast):
    metric = measured("A" * 257, ids="a")
    cast(torch.nn.ModuleList([metric]))
    metric.update(torch.zeros(1, 49_743, 4), torch.zeros(1, 49_743, dtype=torch.long), "a")
    assert (metric.report()["a"].loss, metric.report()["a"].tokens) == (approx(1.386294, abs=1e-6), 50_000)


def test_a_model_built_on_the_meta_device_gets_a_working_metric():
    with torch.device("meta"):
        parent = torch.nn.ModuleList([DomainCrossEntropy(["a"])])
    parent.to_empty(device="cpu")[0].update(*tokens("A"), "a")
    assert parent[0].compute() == {"a": approx(LN4)}


def test_a_large_half_precision_update_does_not_overflow():
    generator = torch.Generator().manual_seed(0)
    logits = (3 * torch.randn(8, 4096, 16, generator=generator)).half()
    labels = torch.randint(16, (8, 4096), generator=generator)
    metric = DomainCrossEntropy(["a"])
    metric.update(logits, labels, "a")
    expected = reference.loss(reference.sequences(logits, labels, torch.zeros(8, dtype=torch.long))[0])
    assert metric.report()["a"].loss == approx(expected, rel=1e-5)


@given(
    seed=st.integers(0, 999),
    cuts=st.lists(st.integers(0, 12), max_size=5),
    shift=st.booleans(),
    packed=st.booleans(),
    route=st.sampled_from(["update", "forward", "update_losses"]),
)
def test_any_split_into_batches_gives_the_float64_result(seed, cuts, shift, packed, route):
    generator = torch.Generator().manual_seed(seed)
    logits = 4 * torch.randn(12, 6, 11, generator=generator)
    labels = torch.randint(11, (12, 6), generator=generator)
    labels[torch.rand(12, 6, generator=generator) < 0.3] = -100
    ids = torch.randint(3, (12, 6) if packed else (12,), generator=generator)
    metric = DomainCrossEntropy(["x/a", "x/b", "c", "absent"], shift_labels=shift)
    scores = token_losses(logits, labels, shift_labels=shift) if route == "update_losses" else logits
    for batch in zip(*(each.tensor_split(sorted(cuts)) for each in (scores, labels, ids)), strict=True):
        getattr(metric, route)(*batch)
    report, found = metric.report(), reference.sequences(logits, labels, ids, shift)
    for result, members in [
        (report["x/a"], [0]),
        (report["c"], [2]),
        (report["x"], [0, 1]),
        (report.overall, [0, 1, 2]),
    ]:
        seqs = [seq for member in members for seq in found.get(member, [])]
        assert (result.tokens, result.sequences) == (reference.count(seqs), len(seqs))
        assert result.loss == (approx(reference.loss(seqs), rel=1e-5) if seqs else None)
        assert result.stderr == approx(reference.stderr(seqs), rel=1e-4, abs=1e-6)
    assert report["absent"].status == "no_data"


def test_forward_gives_the_batch_and_keeps_the_total():
    metric = measured("A", ids="a")
    assert metric(*tokens("BBB"), "a") == {"a": approx(LN2)}
    assert metric.compute() == {"a": approx(0.866434, abs=1e-6)}


def test_grad_modes_can_alternate_and_no_graph_is_kept():
    logits, labels = tokens("A")
    with torch.inference_mode():
        metric = measured("A", ids="a").clone()
        metric.reset()
        metric(logits, labels, "a")
    metric.update(logits.requires_grad_(), labels, "a")
    metric.update_losses(logits.sum(-1) + LN4, labels, "a")
    assert (metric.report()["a"].loss, metric.report()["a"].tokens) == (approx(LN4), 3)
    assert not metric.sums.requires_grad


def through_state_dict(metric):
    metric.persistent(True)
    file = io.BytesIO()
    torch.save(torch.nn.ModuleList([metric]).state_dict(), file)
    file.seek(0)
    twin = DomainCrossEntropy(["b", "a"])
    torch.nn.ModuleList([twin]).load_state_dict(torch.load(file, weights_only=True))
    return twin


@pytest.mark.parametrize(
    "twin_of", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_state_dict]
)
def test_a_copy_has_the_state_and_goes_its_own_way(twin_of):
    metric = measured("A", ids="a")
    twin = twin_of(metric)
    twin.update(*tokens("B"), "b")
    assert twin.compute() == {"a": approx(LN4), "b": approx(LN2)}
    assert metric.compute() == {"a": approx(LN4)}


def test_state_from_other_domains_is_refused():
    metric = measured("A", ids="a")
    metric.persistent(True)
    with pytest.raises(ValueError, match=r"lacks \['c'\] and has unknown \['b'\]"):
        DomainCrossEntropy(["a", "c"]).load_state_dict(metric.state_dict())


def test_a_collection_keeps_instances_with_different_settings_apart():
    collection = MetricCollection({"x": DomainCrossEntropy(["a"]), "y": DomainCrossEntropy(["b"], ignore_index=1)})
    logits, labels = tokens("AA")
    collection.update(logits, labels, [0])
    collection.update(logits, labels + 1, [0])
    assert (collection["x"].report()["a"].tokens, collection["y"].report()["b"].tokens) == (4, 2)


def test_bits_per_byte_needs_bytes_for_every_token():
    metric = DomainCrossEntropy(["a", "b"])
    metric.update(*tokens("AB-", "AB-"), ["a", "b"], num_bytes=torch.tensor([[2, 4, 50]] * 2))
    metric.update(*tokens("A"), "b")
    report = metric.report()
    assert (report["a"].bits_per_byte, report["b"].bits_per_byte) == (approx(0.5), None)
    assert report.overall.bits_per_byte is None


def test_ten_thousand_domains_work():
    assert measured("A", ids="9999", domains=map(str, range(10_000))).compute() == {"9999": approx(LN4)}


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_threads_that_share_a_metric_lose_and_repeat_nothing(backend):
    metric, batch = DomainCrossEntropy(["a"], backend=backend), tokens("AB" * 32)

    def work(thread):
        for _ in range(200):
            if thread % 2:
                metric.update(*batch, "a")
            else:
                assert metric(*batch, "a")["a"].item() == approx((LN2 + LN4) / 2)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert (metric.report()["a"].tokens, metric.update_count) == (51_200, 800)


def test_a_reset_on_an_accelerator_copies_nothing_from_the_cpu(monkeypatch):
    monkeypatch.setattr("domainloss.metrics.base.state_device", lambda device: device)
    metric, moves = DomainCrossEntropy(["a"]).to("meta"), []

    class Moves(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            moves.append(result.device != args[0].device)
            return result

    with Moves():
        metric.reset()
    assert metric.sums.is_meta
    assert moves
    assert not any(moves)
