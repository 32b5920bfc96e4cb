"""What all of our Composer callbacks do."""

from composer import Callback, Logger, State

from domainloss._agreement import check_ranks_agree
from domainloss._checks import listed
from domainloss._ranks import from_all_ranks
from domainloss.adapters.composer.logs import drop_no_data
from domainloss.data import MixtureLoader
from domainloss.data.base import DomainLoader


class DomainCallback(Callback):
    """Keeps ``NO_DATA`` out of the logs and a ``MixtureLoader`` in step, and knows which evals were scheduled."""

    def __init__(self) -> None:
        self._fitting = False
        self._in_scheduled_eval = False

    def init(self, state: State, logger: Logger) -> None:
        drop_no_data(state, logger)

    def fit_start(self, state: State, logger: Logger) -> None:
        self._fitting = True
        loader = state.train_dataloader
        _check_ranks(state, [loader, *(evaluator.dataloader.dataloader for evaluator in state.evaluators)])
        if isinstance(loader, MixtureLoader):
            # The loader knows its own position. Composer would otherwise skip batches to find it again.
            state.dataset_resumption["train"] = True
            if state.dataloader_len is not None:
                loader.epoch_batches = int(state.dataloader_len)  # `train_subset_num_batches` ends epochs too
            loader._continue_epoch_at(int(state.timestamp.batch_in_epoch))

    def fit_end(self, state: State, logger: Logger) -> None:
        # Composer evaluates once more after this. Mixing on that eval would make a split run differ from a whole one.
        self._fitting = False

    def eval_before_all(self, state: State, logger: Logger) -> None:
        self._in_scheduled_eval = self._fitting

    def eval_start(self, state: State, logger: Logger) -> None:
        if not self._in_scheduled_eval:  # `eval_standalone_start` comes before the state has the evaluators
            _check_ranks(state, [state.dataloader])

    def eval_after_all(self, state: State, logger: Logger) -> None:
        self._in_scheduled_eval = False

    def eval_standalone_start(self, state: State, logger: Logger) -> None:
        self._in_scheduled_eval = False

    def _settings(self) -> dict[str, object]:
        """What every rank has to have alike."""
        return {}

    def _require_evaluator(self, state: State, label: str) -> None:
        labels = [evaluator.label for evaluator in state.evaluators]
        if label not in labels:
            raise ValueError(
                f"{type(self).__name__} needs an evaluator labelled {label!r}, but the Trainer has {listed(labels)}. "
                f"Pass `eval_dataloader=Evaluator(label={label!r}, ...)`."
            )


def _check_ranks(state: State, loaders: list[object]) -> None:
    """Covers all of our callbacks: whichever comes first might otherwise fail on one rank and strand the others."""
    # The kinds come first, since only our loaders take part in the collectives below.
    kinds = [type(loader).__name__ if isinstance(loader, DomainLoader) else "another loader" for loader in loaders]
    settings: dict[str, object] = {"loaders": kinds}
    for callback in state.callbacks:
        if isinstance(callback, DomainCallback):
            settings |= {f"{type(callback).__name__}.{name}": value for name, value in callback._settings().items()}
    check_ranks_agree("The Trainer", settings)
    errors = []
    for loader in loaders:
        try:
            if isinstance(loader, MixtureLoader):
                loader.set_proportions(loader.proportions)
            elif isinstance(loader, DomainLoader):
                loader._check_ranks()
        except ValueError as error:
            errors.append(str(error))
    # The ranks outside a loader's `process_group` have to stop too.
    if message := next(filter(None, from_all_ranks("\n".join(errors))), None):
        raise ValueError(message)


def unwrapped_model(state: State) -> object:
    return getattr(state.model, "module", state.model) if state.is_model_ddp else state.model
