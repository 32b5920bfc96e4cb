import math

import pytest
import torch
from pytest import approx
from torch.utils.data import DataLoader

pytest.importorskip("composer")

from composer import Callback, Evaluator

from domainloss import DomainLossWarning, EvalLoader, ExcessLoss, MixtureLoader, linear_token_losses
from domainloss.adapters.composer import DomainLossMonitor, DynamicMixing
from tests import reference
from tests.adapters.composer_run import (
    DOMAINS,
    LENGTH,
    PROPORTIONS,
    TARGETS,
    Bigram,
    Witness,
    corpus,
    evaluator,
    hugging_face_model,
    logged,
    mixing_callbacks,
    train_loader,
    trainer,
)

pytestmark = pytest.mark.filterwarnings("ignore")


def assert_logs_match(run, witness, labels):
    logs = logged(run)
    assert witness.sequences
    for label in labels:
        for name in DOMAINS:
            losses = logs.get(f"metrics/{label}/{name}_LanguageCrossEntropy", {})
            assert losses == approx(witness.losses(label, name), rel=1e-5)
            counts = logs[f"metrics/{label}/{name}_tokens"]
            assert counts == {step: reference.count(witness.sequences.get((label, name, step), [])) for step in counts}
            assert counts.keys() == logs[f"metrics/{label}/web_tokens"].keys()
        for step in logs[f"metrics/{label}/web_tokens"]:
            total = sum(logs[f"metrics/{label}/{name}_tokens"][step] for name in DOMAINS)
            assert logs[f"metrics/{label}/DomainTokens"][step] == total


@pytest.mark.parametrize("model", [Bigram, hugging_face_model])
def test_an_unedited_model_gets_right_losses_and_a_guarded_mixture(model):
    witness = Witness()
    evaluators = [evaluator(), evaluator("other", rare=3, web=2)]
    run = trainer(model(), eval_dataloader=evaluators, callbacks=[witness, *mixing_callbacks()])
    with pytest.warns(DomainLossWarning, match=r"rare \(no data\)"):
        run.fit()
    logs = logged(run)
    assert_logs_match(run, witness, ["train", "eval", "other"])
    assert 0 < len(logs["metrics/train/rare_LanguageCrossEntropy"]) < 6
    assert all(math.isfinite(value) for points in logs.values() for value in points.values())
    assert set(logs["metrics/train/rare_weight"].values()) == {0.1}

    odds = {name: PROPORTIONS[name] * math.exp(witness.losses("eval", name)[3] - TARGETS[name]) for name in DOMAINS[:2]}
    web = 0.9 * (0.9999 * odds["web"] / sum(odds.values()) + 0.00005)
    assert list(logs["metrics/train/web_weight"].values()) == approx([0.6] * 3 + [web] * 3, rel=1e-5)

    window = [seq for step in range(2, 6) for seq in witness.sequences.get(("train", "rare", step), [])]
    assert logs["metrics/train/rare_running_loss"][5] == approx(reference.loss(window), rel=1e-5)


class Sliced(Bigram):
    def update_metric(self, batch, outputs, metric):
        metric.update(outputs[:, :-1].contiguous(), batch["labels"][:, 1:].contiguous())


@pytest.mark.parametrize("model", [Bigram, Sliced, hugging_face_model])
def test_packed_rows_from_any_loader_follow_their_targets(model):
    generator = torch.Generator().manual_seed(0)
    rows = [row | {"set": torch.randint(3, (LENGTH,), generator=generator)} for row in corpus(web=24)["web"]]
    witness = Witness("set")
    callbacks = [witness, DomainLossMonitor(DOMAINS, domain_key="set")]
    run = trainer(
        model(), train_dataloader=DataLoader(rows, 4), eval_dataloader=DataLoader(rows, 5), callbacks=callbacks
    )
    run.fit()
    assert_logs_match(run, witness, ["train", "eval"])


@pytest.mark.parametrize("model", [Bigram, Sliced, hugging_face_model])
@pytest.mark.parametrize("key", ["sequence_id", "position_ids"])
def test_a_packed_batch_has_the_stderr_of_its_documents(model, key):
    marks = {"sequence_id": [0, 0, 0, 1, 1, 2, 2, 2], "position_ids": [0, 1, 2, 0, 1, 0, 1, 2]}
    rows = [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in corpus(web=4)["web"]]
    loader = EvalLoader({"web": [row | {key: torch.tensor(marks[key])} for row in rows]}, 4)
    witness, monitor = Witness(), DomainLossMonitor(DOMAINS)
    options = {"train_dataloader": loader, "eval_dataloader": loader, "max_duration": "1ba"}
    trainer(model(), callbacks=[witness, monitor], **options).fit()
    for label, step in [("train", 0), ("eval", 1)]:
        # A row's losses are those of its tokens 1 to 7.
        documents = [part for row in witness.sequences[label, "web", step] for part in (row[:2], row[2:4], row[4:])]
        result = monitor.reports[label]["web"]
        assert (result.sequences, result.stderr) == (12, approx(reference.stderr(documents), rel=1e-4))


def test_a_standalone_eval_is_measured_and_does_not_mix():
    witness = Witness()
    run = trainer(callbacks=[witness, *mixing_callbacks()])
    run.fit()
    before = run.state.train_dataloader.proportions
    witness.sequences.clear()
    run.eval()
    run.eval(evaluator("late", rare=2))
    assert_logs_match(run, witness, ["late"])
    assert run.state.train_dataloader.proportions == before


class Retries(Callback):
    """Runs out of memory once in training and once in eval, each after a microbatch has been counted."""

    def __init__(self):
        self.forwards = self.eval_forwards = 0

    def fit_start(self, state, logger):
        # Composer only allows "auto" on a GPU, but its retry loop runs anywhere.
        state.auto_microbatching = state.evaluators[0].auto_microbatching = True

    def after_train_batch(self, state, logger):
        self.forwards += 1
        if self.forwards == 2:
            raise RuntimeError("CUDA out of memory")

    def eval_after_forward(self, state, logger):
        self.eval_forwards += 1
        if self.eval_forwards == 4:
            raise RuntimeError("CUDA out of memory")


def test_a_retry_after_running_out_of_memory_counts_nothing_twice():
    retries = Retries()
    runs = [trainer(lr=0, callbacks=[DomainLossMonitor(DOMAINS), *extra]) for extra in ([], [retries])]
    for run in runs:
        run.fit()
    plain, retried = map(logged, runs)
    assert retries.forwards == 7
    for key in ["metrics/eval/web_tokens", "metrics/eval/code_tokens", "metrics/train/web_running_loss"]:
        assert retried[key] == approx(plain[key])


class NeverFeeds(Bigram):
    def update_metric(self, batch, outputs, metric):
        pass


class FeedsOnlyInTraining(Bigram):
    def update_metric(self, batch, outputs, metric):
        if self.in_training_step:
            super().update_metric(batch, outputs, metric)

    def eval_forward(self, batch, outputs=None):
        self.in_training_step = outputs is not None
        return super().eval_forward(batch, outputs)


class Selects(Bigram):
    def update_metric(self, batch, outputs, metric):
        metric.update(outputs.flatten(0, 1)[:4], self.targets(batch).flatten()[:4])


class Overwrites(Bigram):
    def update_metric(self, batch, outputs, metric):
        one_hot = torch.nn.functional.one_hot(self.targets(batch).clamp(min=0), outputs.shape[-1])
        super().update_metric(batch, outputs.softmax(-1) - one_hot, metric)


class Fused(Bigram):
    def __init__(self, flat):
        super().__init__(metrics=dict)
        self.flat = flat

    def update_metric(self, batch, outputs, metric):
        hidden, labels = torch.nn.functional.one_hot(batch["input_ids"], len(self.table)).float(), self.targets(batch)
        losses = linear_token_losses(hidden, self.table.T, labels)
        metric.update_losses(*(each.flatten() if self.flat else each for each in (losses, labels)))


@pytest.mark.parametrize("flat", [False, True])
def test_a_fused_head_feeds_token_losses(flat):
    witness = Witness()
    run = trainer(Fused(flat), lr=0, callbacks=[witness, *mixing_callbacks()])
    run.fit()
    assert_logs_match(run, witness, ["train", "eval"])


class FeedsOnlyInEval(FeedsOnlyInTraining):
    def update_metric(self, batch, outputs, metric):
        if not self.in_training_step:
            Bigram.update_metric(self, batch, outputs, metric)


def test_without_training_steps_the_monitor_still_scores_evals_and_steers():
    witness = Witness()
    callbacks = [witness, DomainLossMonitor(DOMAINS, train=False), DynamicMixing(ExcessLoss(TARGETS))]
    run = trainer(FeedsOnlyInEval(), callbacks=callbacks)
    run.fit()
    assert_logs_match(run, witness, ["eval"])
    assert "metrics/train/web_tokens" not in logged(run)
    assert run.state.train_dataloader.proportions != PROPORTIONS


PLAIN = DataLoader(corpus(web=8)["web"], 4)
NAMED = DataLoader([row | {"domain": 3} for row in corpus(web=8)["web"]], 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"train_dataloader": PLAIN}, r"ids under 'domain'.*\['input_ids', 'labels'\].*set `domain_key`"),
        (lambda: {"eval_dataloader": PLAIN}, "list the others in `evaluators`"),
        (lambda: {"train_dataloader": NAMED}, "`domain_ids` to be from 0 to 2"),
        (lambda: {"train_dataloader": train_loader(domain_key="set")}, "Give both the same"),
        (lambda: {"eval_dataloader": EvalLoader({"cod": [{}]}, 1)}, "unknown domain 'cod'.*Did you mean 'code'"),
        (lambda: {"model": NeverFeeds()}, "never fed.*update_metric"),
        (lambda: {"model": FeedsOnlyInTraining()}, "never fed.*update_metric"),
        (lambda: {"model": hugging_face_model(use_logits=False)}, "use_logits=True"),
        (lambda: {"model": Selects()}, "Cannot tell the domains"),
        (lambda: {"model": Overwrites()}, "overwritten.*cross_entropy=False"),
        (lambda: {"callbacks": mixing_callbacks()[:1]}, "needs a DomainLossMonitor"),
        (lambda: {"callbacks": mixing_callbacks(), "train_dataloader": PLAIN}, "Train on a MixtureLoader"),
        (lambda: {"callbacks": mixing_callbacks(), "eval_dataloader": [evaluator("val")]}, r"labelled 'eval'.*'val'"),
        (lambda: {"callbacks": [DomainLossMonitor(DOMAINS), DynamicMixing(ExcessLoss({"web": 1}))]}, "lacks"),
    ],
)
def test_a_wrong_set_up_says_what_to_change(options, message):
    run = trainer(**{"callbacks": [DomainLossMonitor(DOMAINS)]} | options())
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        run.fit()


def test_an_evaluator_without_domains_can_be_left_out():
    evaluators = [evaluator(), Evaluator(label="plain", dataloader=PLAIN)]
    run = trainer(eval_dataloader=evaluators, callbacks=[DomainLossMonitor(DOMAINS, evaluators=["eval"])])
    run.fit()
    assert [key for key in logged(run) if key.startswith("metrics/plain")] == ["metrics/plain/LanguageCrossEntropy"]


def test_a_loader_with_fewer_domains_in_another_order_is_mapped_by_name():
    witness = Witness()
    loader = MixtureLoader(corpus(rare=9, web=9), [1, 3], 4)
    run = trainer(train_dataloader=loader, callbacks=[witness, DomainLossMonitor(DOMAINS)])
    run.fit()
    assert_logs_match(run, witness, ["train"])
