"""Supervised fine-tuning with LoRA, as TRL's guide has it. It knows nothing of Stoker."""

import random
import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import SFTConfig, SFTTrainer

set_seed(0)
words = ["<pad>", "<eos>", *(f"w{number}" for number in range(1500))]
splitter = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "<pad>"))
splitter.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="<pad>", eos_token="<eos>")
texts = [" ".join(random.choices(words[2:], k=random.randint(10, 40))) for _ in range(32)]
sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}

trainer = SFTTrainer(
    LlamaForCausalLM(LlamaConfig(vocab_size=len(words), intermediate_size=128, **sizes)),
    SFTConfig(
        output_dir="out",
        learning_rate=1e-3,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        bf16=False,
        use_cpu=True,
    ),
    train_dataset=Dataset.from_dict({"text": texts}),
    processing_class=tokenizer,
    peft_config=LoraConfig(target_modules="all-linear", lora_dropout=0.1),
)
before = {name: weight.clone() for name, weight in trainer.model.state_dict().items()}
trainer.train()
torch.save((before, trainer.model.state_dict()), sys.argv[1])
