"""A loop with accumulation, as Accelerate's guide has it. It knows nothing of Stoker."""

import sys

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

set_seed(0)
accelerator = Accelerator(gradient_accumulation_steps=2, cpu=True)
layer = nn.TransformerEncoderLayer(64, 2, 128, activation="gelu", batch_first=True, bias=False)
model = nn.Sequential(nn.Embedding(100, 64), layer, nn.Linear(64, 100))
before = {name: weight.clone() for name, weight in model.state_dict().items()}
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
loader = DataLoader(TensorDataset(*torch.randint(100, (2, 64, 16))), 8, shuffle=True)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

for _ in range(2):
    for inputs, targets in loader:
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten()))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
torch.save((before, accelerator.unwrap_model(model).state_dict()), sys.argv[1])
