"""What every log format is read into."""

from dataclasses import dataclass, field

NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|[nN]a[nN]|NAN|[iI]nf(?:inity)?)"
FLAGS = {"true": 1.0, "false": 0.0}
STEP_KEYS = ("train/global_step", "trainer/global_step", "global_step", "step", "_step", "iteration", "iter")


@dataclass(frozen=True, slots=True)
class Record:
    """Numbers that were logged together, under the logger's own keys. A value of ``None`` is "no data".

    ``notes`` are lines that domainloss itself wrote into the log.
    """

    step: int | None
    values: dict[str, float | None] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
