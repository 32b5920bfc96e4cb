"""Fine-tune with TRL and LoRA, with a loss per domain and health checks. The text is from Python's own library.

python integrations/sft_with_lora.py --model distilbert/distilgpt2 --steps 40
"""

import argparse
import inspect
import pydoc_data.topics
import textwrap

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from domainloss.adapters.transformers import HealthCallback, track_domains


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--output", default="checkpoints/sft-with-lora")
    options = parser.parse_args()

    texts = {"prose": pydoc_data.topics.topics["specialnames"], "code": inspect.getsource(textwrap)}
    rows = [{"text": text[i : i + 200], "domain": name} for name, text in texts.items() for i in range(0, 16_000, 200)]
    data = Dataset.from_list(rows).train_test_split(test_size=8, seed=0)

    trainer = SFTTrainer(
        model=options.model,
        args=SFTConfig(
            output_dir=options.output,
            max_steps=options.steps,
            per_device_train_batch_size=2,
            learning_rate=1e-3,
            logging_steps=2,
            eval_strategy="steps",
            eval_steps=max(options.steps // 2, 1),
            bf16=torch.cuda.is_available(),
            report_to=[],
        ),
        train_dataset=data["train"],
        eval_dataset=data["test"],
        peft_config=LoraConfig(r=8, task_type="CAUSAL_LM"),
        callbacks=[HealthCallback(on_fatal="stop")],
    )
    tracker = track_domains(trainer, list(texts))
    trainer.train()
    trainer.save_state()
    print(tracker.reports["eval"])


if __name__ == "__main__":
    main()
