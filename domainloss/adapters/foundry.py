"""What llm-foundry builds from YAML, through the entry points in pyproject.toml."""

from collections.abc import Mapping
from typing import Any

from domainloss.adapters import composer
from domainloss.mixing import ExcessLoss, Guard


# A class, since llm-foundry refuses a function here; and of the same name, since Composer files state under it.
class DynamicMixing(composer.DynamicMixing):
    """``DynamicMixing`` with the arguments of ``ExcessLoss`` as ``rule``, and those of ``Guard`` as ``guard``."""

    def __init__(
        self, rule: Mapping[str, Any] | None = None, guard: Mapping[str, Any] | None = None, evaluator: str = "eval"
    ) -> None:
        super().__init__(None if rule is None else ExcessLoss(**rule), Guard(**guard or {}), evaluator)
