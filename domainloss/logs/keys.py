"""Which of a log's keys belong to a domain, and what they hold."""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from domainloss.logs.record import Record
from domainloss.training.log_keys import LOSS, MIXING_KINDS, PASSES, TOKENS, WEIGHT

_COMPOSER_KINDS = {LOSS: "loss", TOKENS: "tokens", WEIGHT: "proportion", PASSES: "passes"}
_COMPOSER = re.compile(f"metrics/([^/]+)/(.+)_({'|'.join(_COMPOSER_KINDS)})")
# The Trainer's reporters put "train/" before every key that is not from an eval.
_MIXING = re.compile(f"(?:train/)?mixing/(.+)_({'|'.join([*MIXING_KINDS, PASSES])})")
_TRAINER = re.compile(r"(?!metrics/|loss/)(?:(train|val)/|(eval|test)[/_])?(.+)_loss")
_NOT_DOMAINS = frozenset(["train", "eval", "val", "test", "aux", "total", "target"])


@dataclass(frozen=True)
class Key:
    """``kind`` is loss, tokens, passes, or one of the mixing kinds. ``label`` is "train" or an evaluator."""

    kind: str
    domain: str
    label: str = ""


def domain_values(record: Record, wanted: Sequence[str]) -> Iterator[tuple[Key, float | None]]:
    """A name in ``wanted`` is a domain even if trainers use it for something else."""
    # Only its `eval_a_runtime` shows that the Trainer's `eval_a_web_loss` is the domain web in the eval set a.
    timed = (text.removesuffix("_runtime") for text in record.values if text.endswith("_runtime"))
    evals = tuple(sorted((name for name in timed if name.startswith(("eval", "test"))), key=len, reverse=True))
    reserved = _NOT_DOMAINS.difference(wanted)
    for text, value in record.values.items():
        if key := _key(text, evals, reserved):
            yield key, value


@functools.lru_cache(maxsize=1 << 14)
def _key(text: str, evals: tuple[str, ...], reserved: frozenset[str]) -> Key | None:
    if match := _COMPOSER.fullmatch(text):
        return Key(_COMPOSER_KINDS[match[3]], match[2], match[1])
    if match := _MIXING.fullmatch(text):
        return Key(match[2], match[1])
    if not (match := _TRAINER.fullmatch(text)):
        return None
    domain, label = match[3], match[1] or match[2] or "train"
    if prefix := next((name for name in evals if text.startswith(f"{name}_")), None):
        domain, label = text[len(prefix) + 1 : -len("_loss")], prefix.replace("/", "_", 1)
    return Key("loss", domain, label) if domain and domain not in reserved else None
