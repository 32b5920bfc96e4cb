"""Per-domain loss and guarded mixing under Lightning. A bigram model learns bytes of Python's own library.

python integrations/lit_module.py --devices 2 --mix
"""

import argparse
import inspect
import pydoc_data.topics
import textwrap

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import Tensor

from domainloss import ByPerplexity, DomainCrossEntropy, EvalLoader, Guard, MixtureLoader
from domainloss.adapters.lightning import DynamicMixing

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
    parser.add_argument("--mix", action="store_true", help="move the proportions after each validation")
    parser.add_argument("--resume", help="a checkpoint of an earlier run")
    options = parser.parse_args()

    lightning.seed_everything(0)
    data = {"prose": rows(pydoc_data.topics.topics["specialnames"]), "code": rows(inspect.getsource(textwrap))}
    module = Bigram()
    rule, guard = (ByPerplexity(), Guard(min_tokens=200)) if options.mix else (None, None)
    trainer = lightning.Trainer(
        callbacks=[DynamicMixing(module.val_metric, rule, guard)],
        devices=options.devices,
        max_steps=options.steps,
        val_check_interval=max(options.steps // 2, 1),
        log_every_n_steps=1,
        logger=CSVLogger(options.output),
    )
    trainer.fit(
        module,
        MixtureLoader(
            {name: samples[9:] for name, samples in data.items()}, [0.95, 0.05], 4, epoch_batches=options.steps
        ),
        EvalLoader({"prose": data["prose"][:8], "code": data["code"][:9]}, batch_size=4),
        ckpt_path=options.resume,
    )


if __name__ == "__main__":
    main()
