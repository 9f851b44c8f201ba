"""A loop as PyTorch's tutorials have it, on one rank or several. It knows nothing of Stoker."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import DataLoader, Dataset


class Blurred(Dataset):
    def __init__(self):
        self.images, self.labels = torch.randn(48, 3, 12, 12), torch.randint(5, (48,))

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        kernel = torch.rand(3, 1, 3, 3) / 4
        image = F.conv2d(self.images[index][None], kernel, padding=1, groups=3)[0]
        return image, self.labels[index]


rank = int(os.environ.get("RANK", "0"))
torch.manual_seed(rank)
model = trained = nn.Sequential(
    *(nn.Conv2d(3, 16, 3), nn.GroupNorm(4, 16), nn.SiLU(), nn.Flatten()),
    *(nn.Dropout(0.2), nn.Linear(1600, 64), nn.GELU(), nn.Linear(64, 5)),
)
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    trained = nn.parallel.DistributedDataParallel(model)
before = {name: weight.clone() for name, weight in model.state_dict().items()}
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
loader = DataLoader(Blurred(), 8, shuffle=True, num_workers=2)

for _ in range(2):
    for images, labels in loader:
        optimizer.zero_grad()
        F.cross_entropy(trained(images), labels).backward()
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
if rank == 0:
    torch.save((before, model.state_dict()), sys.argv[1])
if dist.is_initialized():
    dist.destroy_process_group()
