"""A small real Composer run: models that know nothing of domains, data, and a record of what happened."""

from collections import defaultdict

import pytest
import torch

pytest.importorskip("composer")

from composer import Callback, ComposerModel, Evaluator, Trainer
from composer.loggers import InMemoryLogger
from composer.metrics.nlp import LanguageCrossEntropy

from domainloss import EvalLoader, ExcessLoss, MixtureLoader
from domainloss.adapters.composer import DomainLossMonitor, DynamicMixing
from tests import reference

VOCAB, LENGTH = 24, 8
DOMAINS = ["web", "code", "rare"]
PROPORTIONS = {"web": 0.6, "code": 0.3, "rare": 0.1}
TARGETS = {"web": 3.0, "code": 2.5, "rare": 1.0}


def corpus(seed=0, **sizes):
    """Each domain draws from tokens of its own, and has some labels ignored."""
    generator = torch.Generator().manual_seed(seed)
    data = {}
    for name, size in sizes.items():
        rows = torch.randint(8, (size, LENGTH), generator=generator) + 8 * DOMAINS.index(name)
        labels = rows.masked_fill(torch.rand(size, LENGTH, generator=generator) < 0.1, -100)
        data[name] = [{"input_ids": row, "labels": label} for row, label in zip(rows, labels, strict=True)]
    return data


class Bigram(ComposerModel):
    def __init__(self, metrics=lambda: {"LanguageCrossEntropy": LanguageCrossEntropy()}):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(VOCAB, VOCAB, generator=torch.Generator().manual_seed(0)))
        self.make_metrics = metrics

    def forward(self, batch):
        return self.table[batch["input_ids"]]

    def eval_forward(self, batch, outputs=None):
        return self(batch) if outputs is None else outputs

    def targets(self, batch):
        return torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)

    def loss(self, outputs, batch):
        return torch.nn.functional.cross_entropy(outputs.flatten(0, 1), self.targets(batch).flatten())

    def get_metrics(self, is_train=False):
        return self.make_metrics()

    def update_metric(self, batch, outputs, metric):
        metric.update(outputs.flatten(0, 1), self.targets(batch).flatten())


def hugging_face_model(use_logits=True):
    from composer.models import HuggingFaceModel
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=VOCAB, n_positions=LENGTH, n_embd=8, n_layer=1, n_head=1, initializer_range=0.5)
    return HuggingFaceModel(GPT2LMHeadModel(config), use_logits=use_logits, metrics=[LanguageCrossEntropy()])


class Witness(Callback):
    """Works out, in float64 from each forward pass, what the logs should say."""

    def __init__(self, domain_key="domain"):
        self.domain_key = domain_key
        self.sequences = defaultdict(list)

    def before_forward(self, state, logger):
        self.labels, self.ids = state.batch["labels"].clone(), state.batch[self.domain_key].clone()

    def after_forward(self, state, logger):
        logits = state.outputs if isinstance(state.outputs, torch.Tensor) else state.outputs["logits"]
        names = getattr(state.dataloader, "domains", DOMAINS)
        for domain, seqs in reference.sequences(logits, self.labels, self.ids, shift=True).items():
            self.sequences[state.dataloader_label, names[domain], int(state.timestamp.batch)] += seqs

    eval_before_forward, eval_after_forward = before_forward, after_forward

    def losses(self, label, name):
        return {key[2]: reference.loss(seqs) for key, seqs in self.sequences.items() if key[:2] == (label, name)}


def evaluator(label="eval", batch_size=4, **sizes):
    loader = EvalLoader(corpus(1, **(sizes or {"code": 5, "web": 6})), batch_size)
    return Evaluator(label=label, dataloader=loader, device_eval_microbatch_size=min(3, batch_size))


def train_loader(batch_size=4, **options):
    return MixtureLoader(corpus(web=40, code=20, rare=5), PROPORTIONS, batch_size, **options)


def mixing_callbacks():
    return [DynamicMixing(ExcessLoss(TARGETS)), DomainLossMonitor(DOMAINS, window=4)]


def trainer(model=None, loggers=(), lr=0.1, **options):
    model = model or Bigram()
    defaults = {
        "train_dataloader": train_loader(),
        "eval_dataloader": [evaluator()],
        "callbacks": mixing_callbacks(),
        "max_duration": "6ba",
        "eval_interval": "3ba" if options.get("eval_dataloader", True) is not None else 1,
        "device_train_microbatch_size": 2,
    }
    return Trainer(
        model=model,
        optimizers=torch.optim.SGD(model.parameters(), lr=lr),
        loggers=[InMemoryLogger(), *loggers],
        device="cpu",
        progress_bar=False,
        seed=0,
        **defaults | options,
    )


def logged(run):
    """Key -> step -> value."""
    memory = next(each for each in run.logger.destinations if isinstance(each, InMemoryLogger))
    return {key: {int(time.batch): float(value) for time, value in points} for key, points in memory.data.items()}
