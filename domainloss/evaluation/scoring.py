"""Score documents in windows, with each rank taking its share."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from domainloss._errors import InputError, input_errors
from domainloss._ranks import world
from domainloss._warnings import Backoff
from domainloss.evaluation.corpus import Corpus, Document
from domainloss.evaluation.model import Model
from domainloss.kernels import token_losses
from domainloss.metrics import DomainCrossEntropy, Report
from domainloss.metrics.report import warn_non_finite

_BATCH_TOKENS = 2048
_BATCHES_SORTED_TOGETHER = 32


@dataclass(frozen=True)
class _Span:
    """A document, or a window whose tensors are views of it. ``losses[t]`` is for predicting ``tokens[t + 1]``."""

    document: Document
    tokens: Tensor
    losses: Tensor
    progress: float

    def windows(self, length: int) -> Iterator["_Span"]:
        for start in range(0, len(self.losses), length):
            losses = self.losses[start : start + length]
            share = len(losses) / len(self.losses)
            yield _Span(self.document, self.tokens[start : start + length + 1], losses, self.progress * share)


@contextmanager
def process_group() -> Iterator[torch.device]:
    """Join the other ranks if torchrun started any, and yield this rank's device."""
    ranks, device = world().size, torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    if ranks > 1:
        # Gloo will do for one small all-reduce. A rank with a long document may reach it hours late.
        with input_errors("RANK and WORLD_SIZE are set, as by torchrun"):
            dist.init_process_group("gloo", timeout=timedelta(days=1))
    yield device
    if ranks > 1:
        dist.destroy_process_group()


@torch.inference_mode()
def score(model: Model, corpus: Corpus, batch_size: int | None, advance: Callable[[float], None]) -> Report:
    """The report of all ranks. After each batch, ``advance`` gets the part of ``corpus.size`` that it covered."""
    here = world()
    with input_errors(corpus.path):
        metric = DomainCrossEntropy(corpus.domains)
    budget = batch_size * model.seq_len if batch_size else max(_BATCH_TOKENS, model.seq_len)
    documents = itertools.islice(corpus.documents(), here.rank, None, here.size)
    for group in _groups(model, documents, budget * _BATCHES_SORTED_TOGETHER):
        for batch in _batches([window for span in group for window in span.windows(model.seq_len)], budget):
            _fill_losses(model, batch)
            advance(sum(window.progress for window in batch))
        for span in group:
            _add(metric, span, with_bytes=not corpus.tokenized)
    report = metric.report()
    if here.rank == 0:
        warn_non_finite(report, Backoff())
    return report


def _groups(model: Model, documents: Iterable[Document], limit: int) -> Iterator[list[_Span]]:
    group: list[_Span] = []
    size = 0
    for document in documents:
        if len(tokens := model.tokens(document.content)) > 1:
            group.append(_Span(document, tokens, torch.empty(len(tokens) - 1), document.size))
            size += len(tokens)
        if size >= limit:
            yield group
            group, size = [], 0
    yield group


def _batches(windows: list[_Span], budget: int) -> Iterator[list[_Span]]:
    """Longest first, so that a batch has little padding."""
    windows.sort(key=lambda window: -len(window.losses))
    start = 0
    while start < len(windows):
        rows = budget // len(windows[start].losses)
        yield windows[start : start + rows]
        start += rows


def _fill_losses(model: Model, batch: list[_Span]) -> None:
    inputs = pad_sequence([window.tokens[:-1] for window in batch], batch_first=True)
    labels = pad_sequence([window.tokens[1:] for window in batch], batch_first=True, padding_value=-100)
    try:
        logits = model.logits(inputs)
    except torch.cuda.OutOfMemoryError as error:
        raise InputError(model.name, "ran out of memory; lower --batch-size or --seq-len, or set --dtype") from error
    for window, row in zip(batch, token_losses(logits, labels.to(logits.device)).cpu(), strict=True):
        window.losses.copy_(row[: len(window.losses)])


def _add(metric: DomainCrossEntropy, span: _Span, *, with_bytes: bool) -> None:
    """As one sequence: the windows of a document are not independent, and would make the standard error too small."""
    labels = span.tokens[None, 1:]
    sizes = torch.zeros_like(labels)
    sizes[0, 0] = span.document.size
    metric.update_losses(span.losses[None], labels, span.document.domain, sizes if with_bytes else None)
