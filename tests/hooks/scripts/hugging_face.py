"""An ordinary Trainer script: 4 steps of 2 batches each, and 2 evaluations of 2 batches each."""

import json

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

set_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2))
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (16, 8))]
arguments = TrainingArguments(
    "output",
    num_train_epochs=1,
    per_device_train_batch_size=2,
    per_device_eval_batch_size=2,
    gradient_accumulation_steps=2,
    eval_strategy="steps",
    eval_steps=2,
    logging_steps=1,
    report_to="none",
    disable_tqdm=True,
    use_cpu=True,
)
trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data[:4])
trainer.train()
print(
    json.dumps(
        [entry[key] for entry in trainer.state.log_history for key in ("loss", "eval_loss") if key in entry]
    )
)
