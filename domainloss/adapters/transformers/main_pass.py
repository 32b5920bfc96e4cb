"""Which forward pass made the loss, where ``compute_loss`` also runs a reference, such as with adapters off."""

from typing import Any

from domainloss.adapters.transformers.scoring import Pass, loss_in, source_in


class MainPass:
    """``stock`` says that ``compute_loss`` is transformers' or TRL's, whose first pass makes the loss."""

    def __init__(self, stock: bool) -> None:
        self._stock = stock
        self._places: dict[int, int] = {}  # by the number of passes, which one had gradients in training

    def among(self, passes: list[Pass], returned: Any, *, training: bool) -> Pass | None:
        outputs = returned[1] if isinstance(returned, tuple) else None
        source = source_in(outputs)
        given_back = [each for each in (source, loss_in(outputs)) if each is not None]
        candidates = [place for place, each in enumerate(passes) if each.with_gradient or not training]
        if not candidates:
            return None
        found = [place for place in candidates if any(passes[place].source() is each for each in given_back)]
        if training:
            found = found or candidates
            self._places[len(passes)] = found[0]
        elif not found and len(passes) in self._places:
            found = [self._places[len(passes)]]
        elif not found and (self._stock or (len(passes) == 1 and (source is None or self._places))):
            found = [0]
        if len(found) != 1:
            raise RuntimeError(
                f"track_domains cannot tell which of {len(passes)} forward passes over a batch made the loss, if any. "
                "Run the others under `torch.no_grad()`, and have `compute_loss` return the outputs of the main one, "
                "unchanged. An SFTTrainer asks for those only if it has `compute_metrics`."
            )
        return passes[found[0]]
