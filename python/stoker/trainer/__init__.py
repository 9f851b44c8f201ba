"""The Trainer: a whole run, which resumes where it was stopped."""

from stoker.trainer.base import AddOnBase, Trainer
from stoker.trainer.stopping import Terminated

__all__ = ["AddOnBase", "Terminated", "Trainer"]
