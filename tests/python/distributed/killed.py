"""A run whose second rank is killed once, in the directory that it is started in."""

import os
import signal
import time
from pathlib import Path

import torch
from jobs import make_trainer

trainer = make_trainer("run", "fsdp:2", save_every=1)


def logging(_):
    if trainer.accelerator.rank == 1 and trainer.updates == 3 and not Path("killed").exists():
        while not Path("run/checkpoints/update-00000002/manifest.json").exists():
            time.sleep(0.01)
        Path("killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)


trainer.logging = logging
trainer.on_fit_start = lambda: Path("resumed_at").write_text(str(trainer.updates))
trainer.fit()
weights = trainer.accelerator.full_state_dict()
if trainer.accelerator.is_main_process:
    torch.save(weights, "weights.pt")
