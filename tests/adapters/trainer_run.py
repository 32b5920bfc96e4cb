"""A small real run of the transformers Trainer."""

from collections import defaultdict

import pytest
import torch

pytest.importorskip("transformers", minversion="4.57")

from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from tests import reference

VOCAB, DOMAINS = 32, ["web", "code", "rare"]


def llama(**options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCAB, **sizes | options))


def samples(seed=0, **sizes):
    """Of uneven length. A token shows its domain, as `token // 10`; 30 is padding and 31 never comes."""
    generator, rows = torch.Generator().manual_seed(seed), []
    for name, size in sizes.items():
        for _ in range(size):
            length = int(torch.randint(4, 12, (), generator=generator))
            ids = (torch.randint(10, (length,), generator=generator) + 10 * DOMAINS.index(name)).tolist()
            rows.append({"input_ids": ids, "labels": ids, "domain": name})
    return rows


EVAL = samples(1, web=4, code=3)


def shifted(rows):
    return [row | {"labels": [*row["input_ids"][1:], -100]} for row in rows]


def pad(features):
    longest = max(len(feature["input_ids"]) for feature in features)
    return {
        key: torch.tensor([[*feature[key], *[value] * (longest - len(feature[key]))] for feature in features])
        for key, value in {"input_ids": 30, "labels": -100}.items()
    }


def arguments(folder, kind=TrainingArguments, **options):
    defaults = {
        "max_steps": 4,
        "logging_steps": 2,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "learning_rate": 1e-2,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    return kind(output_dir=str(folder), use_cpu=True, **defaults | options)


def trainer(folder, model=None, *, kind=Trainer, given=None, **options):
    parts = {"train_dataset": samples(web=20, code=12), "eval_dataset": list(EVAL), "data_collator": pad}
    return kind(model=model or llama(initializer_range=0.3), args=arguments(folder, **options), **parts | (given or {}))


def watch_losses(run, fused=False):
    """(step, domain) -> token losses in float64, from each training batch's outputs and its tokens alone."""
    found, base = defaultdict(list), next(m for m in run.model.modules() if isinstance(m, LlamaForCausalLM))

    def hook(_module, args, kwargs, outputs):
        ids = kwargs["input_ids"] if "input_ids" in kwargs else args[0]
        if base.training:
            logits = outputs.last_hidden_state.double() @ base.lm_head.weight.double().T if fused else outputs.logits
            labels = ids.masked_fill(ids == 30, -100)
            if kwargs.get("position_ids") is not None:
                labels[kwargs["position_ids"] == 0] = -100
            for domain, seqs in reference.sequences(logits, labels, ids // 10, shift=True).items():
                found[run.state.global_step + 1, DOMAINS[domain]] += seqs

    (base.model if fused else base).register_forward_hook(hook, with_kwargs=True)
    return found


def expected_train_logs(*found):
    """For each logged step, from the losses of every rank, at two steps a line."""
    lines = defaultdict(lambda: defaultdict(list))
    for each in found:
        for (step, name), seqs in each.items():
            lines[step + step % 2][f"{name}_loss"] += seqs
    return {
        step: {key: pytest.approx(reference.loss(seqs), rel=1e-5) for key, seqs in line.items()}
        for step, line in lines.items()
    }


def train_logs(run):
    keys = [f"{name}_loss" for name in DOMAINS]
    return {line["step"]: {k: line[k] for k in keys if k in line} for line in run.state.log_history if "loss" in line}


def expected_eval(model, rows, prefix="eval"):
    found = defaultdict(list)
    model.eval()
    for row in rows:
        ids = torch.tensor([row["input_ids"]])
        with torch.no_grad():
            found[row["domain"]] += reference.sequences(model(input_ids=ids).logits, ids, ids[:, 0] * 0, shift=True)[0]
    return {f"{prefix}_{name}_loss": reference.loss(seqs) for name, seqs in found.items()}


def domain_part(metrics):
    return {key: value for key, value in metrics.items() if key.endswith(tuple(f"_{name}_loss" for name in DOMAINS))}
