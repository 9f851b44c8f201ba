"""Dataclasses and Stoker's configs from flags, argument files, JSON and YAML."""

from stoker.aparser._parser import DataClassArgumentParser
from stoker.aparser._schema import Argu
from stoker.aparser._values import ConfigError

__all__ = ["Argu", "ConfigError", "DataClassArgumentParser"]
