"""Text classification, as Transformers' guide has it. It knows nothing of Stoker."""

import sys

import torch
from datasets import Dataset
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    Trainer,
    TrainingArguments,
    set_seed,
)

set_seed(0)
sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
model = BertForSequenceClassification(BertConfig(vocab_size=5000, intermediate_size=128, **sizes))
before = {name: weight.clone() for name, weight in model.state_dict().items()}
mask = torch.arange(24) < torch.randint(8, 25, (48, 1))
columns = {
    "input_ids": torch.randint(1, 5000, (48, 24)) * mask,
    "attention_mask": mask.long(),
    "labels": torch.randint(2, (48,)),
}
data = Dataset.from_dict(columns).train_test_split(test_size=16, seed=0)

arguments = TrainingArguments(
    output_dir="out",
    learning_rate=1e-3,
    per_device_train_batch_size=8,
    num_train_epochs=2,
    weight_decay=0.01,
    eval_strategy="epoch",
    save_strategy="epoch",
    dataloader_num_workers=1,
    use_cpu=True,
)
trainer = Trainer(model, arguments, train_dataset=data["train"], eval_dataset=data["test"])
trainer.train()
torch.save((before, model.state_dict()), sys.argv[1])
