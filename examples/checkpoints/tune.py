"""Fine-tunes the last layer of distilgpt2 on text.txt. The walk-through in the docs runs it."""

import os
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

path = os.path.expanduser("~/models/distilgpt2")
tokenizer, model = AutoTokenizer.from_pretrained(path), AutoModelForCausalLM.from_pretrained(path)
for name, weights in model.named_parameters():
    weights.requires_grad = ".h.5." in name
ids = tokenizer(Path("text.txt").read_text(), return_tensors="pt", verbose=False).input_ids[0]
rows = [{"input_ids": row, "labels": row} for row in ids[: len(ids) // 32 * 32].view(-1, 32)]
arguments = TrainingArguments(
    "out",
    max_steps=30,
    per_device_train_batch_size=2,
    logging_steps=10,
    save_steps=10,
    save_total_limit=2,
    use_cpu=not torch.cuda.is_available(),
    ddp_find_unused_parameters=False,
)
trainer = Trainer(model, arguments, train_dataset=rows)
trainer.train(resume_from_checkpoint=get_last_checkpoint("out") if os.path.isdir("out") else None)
trainer.save_model("model")
