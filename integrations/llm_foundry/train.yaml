# A small llm-foundry run that logs a loss for each stream. `make foundry` writes its data and tokenizer, and runs it.
variables:
  eos_token_id: 1
max_seq_len: 32
seed: 17
run_name: streams

model:
  name: mpt_causal_lm
  init_device: cpu
  d_model: 32
  n_heads: 2
  n_layers: 1
  expansion_ratio: 2
  max_seq_len: ${max_seq_len}
  vocab_size: 64
  loss_fn: torch_crossentropy
  attn_config: {attn_impl: torch, attn_uses_sequence_id: true}

tokenizer:
  name: ./tokenizer

train_loader:
  name: text_with_domains
  dataset:
    streams:
      web: {local: data/web, split: train, proportion: 0.6}
      code: {local: data/code, split: train, proportion: 0.3}
      wiki: {local: data/wiki, split: train, proportion: 0.1}
    shuffle: true
    max_seq_len: ${max_seq_len}
    eos_token_id: ${variables.eos_token_id}
  drop_last: true
  num_workers: 1

eval_loader:
  name: text_with_domains
  dataset:
    streams:  # matched by name, so in any order
      wiki: {local: data/wiki, split: val}
      web: {local: data/web, split: val}
      code: {local: data/code, split: val}
    max_seq_len: ${max_seq_len}
    eos_token_id: ${variables.eos_token_id}
  drop_last: false
  num_workers: 1

callbacks:
  domain_loss_monitor: {domains: [code, web, wiki]}

optimizer: {name: decoupled_adamw, lr: 1.0e-2, weight_decay: 0.0}
scheduler: {name: constant_with_warmup, t_warmup: 0ba}
max_duration: 20ba
eval_interval: 10ba
global_train_batch_size: 8
device_train_microbatch_size: 4
device_eval_batch_size: 4
precision: fp32

loggers:
  tensorboard: {log_dir: logs}
log_to_console: false
progress_bar: false
save_folder: checkpoints
save_interval: 10ba
save_filename: "{batch}.pt"
