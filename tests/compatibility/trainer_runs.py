"""A real transformers run. The release ran it to make the fixtures, so a change here needs new fixtures."""

import pytest
import torch

pytest.importorskip("transformers", minversion="4.57")

from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from domainloss.adapters.transformers import HealthCallback, track_domains

DOMAINS = ["web", "code", "rare"]


def samples(start, count):
    rows = [[(row * 5 + t * (t + row % 3)) % 16 for t in range(6)] for row in range(start, start + count)]
    return [{"input_ids": ids, "labels": ids, "domain": DOMAINS[i % 3 == 0]} for i, ids in enumerate(rows)]


def build(folder, **options):
    """Token 5 has an embedding of zeros, which gives the health callback a finding to store."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=16, initializer_range=0.3, **sizes))
    model.get_input_embeddings().weight.data[5] = 0
    arguments = TrainingArguments(
        output_dir=str(folder),
        use_cpu=True,
        max_steps=8,
        logging_steps=2,
        eval_strategy="steps",
        eval_steps=2,
        per_device_train_batch_size=2,
        learning_rate=1e-2,
        report_to=[],
        disable_tqdm=True,
        **{"save_strategy": "no"} | options,
    )
    if hasattr(arguments, "logging_dir"):
        arguments.logging_dir = "logs"  # the default has the host's name in it
    return Trainer(
        model, arguments, train_dataset=samples(0, 20), eval_dataset=samples(50, 5), callbacks=[HealthCallback()]
    )


def train(folder, checkpoint=None, **options):
    """The losses that the run logged, by key and step."""
    trainer = build(folder, **options)
    track_domains(trainer, DOMAINS)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    logs = {}
    for line in trainer.state.log_history:
        for key in line:
            if key.endswith("loss") and key != "train_loss":
                logs.setdefault(key, {})[str(line["step"])] = line[key]
    return logs
