"""The plain metric in a Lightning module. A bigram model learns bytes of Python's own library.

python integrations/lit_module.py --devices 2
"""

import argparse
import inspect
import pydoc_data.topics
import textwrap

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import Tensor

from domainloss import DomainCrossEntropy, EvalLoader, MixtureLoader

DOMAINS = ["prose", "code"]


class Bigram(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.table = torch.nn.Embedding(256, 256)
        self.train_metric = DomainCrossEntropy(DOMAINS, shift_labels=True)
        self.val_metric = DomainCrossEntropy(DOMAINS, shift_labels=True)

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        logits = self.table(batch["input_ids"])
        self.train_metric.update(logits, batch["labels"], batch["domain"])
        # Not `log_dict`: within an epoch, it would repeat an absent domain's last loss as this step's.
        losses = {f"train/{name}_loss": loss.item() for name, loss in self.train_metric.compute().items()}
        for logger in self.loggers:
            logger.log_metrics(losses, step=self.global_step)
        self.train_metric.reset()
        return torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:])

    def validation_step(self, batch: dict[str, Tensor]) -> None:
        self.val_metric.update(self.table(batch["input_ids"]), batch["labels"], batch["domain"])

    def on_validation_epoch_end(self) -> None:
        # Once per eval. Logged at each step, Lightning would average the batches' means, and not weight by tokens.
        # compute() has already summed over the ranks, so all log the same keys, and need no `sync_dist`.
        self.log_dict({f"val/{name}_loss": loss for name, loss in self.val_metric.compute().items()})
        self.val_metric.reset()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.1)


def rows(text: str) -> list[dict[str, Tensor]]:
    tokens = torch.tensor(list(text.encode()[:16_000])).view(-1, 32)
    return [{"input_ids": row, "labels": row} for row in tokens]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--output", default="checkpoints/lit-module")
    options = parser.parse_args()

    lightning.seed_everything(0)
    data = {"prose": rows(pydoc_data.topics.topics["specialnames"]), "code": rows(inspect.getsource(textwrap))}
    trainer = lightning.Trainer(
        devices=options.devices,
        max_steps=options.steps,
        val_check_interval=max(options.steps // 2, 1),
        log_every_n_steps=1,
        logger=CSVLogger(options.output),
    )
    trainer.fit(
        Bigram(),
        MixtureLoader(
            {name: samples[9:] for name, samples in data.items()}, [0.95, 0.05], 4, epoch_batches=options.steps
        ),
        EvalLoader({"prose": data["prose"][:8], "code": data["code"][:9]}, batch_size=4),
    )


if __name__ == "__main__":
    main()
