"""Meshes, partition rules, and the layers and helpers of training on many devices."""

from stoker._C import Mesh
from stoker.distributed._experts import MixtureOfExperts
from stoker.distributed._specs import (
    BATCH,
    EMBED,
    EXPERT,
    HEAD,
    KV_HEAD,
    LENGTH,
    MLP,
    VOCAB,
    ColumnWise,
    PartitionSpec,
    Replicated,
    RowWise,
    llama_rules,
)
from stoker.distributed._trees import (
    auto_partition_spec,
    create_mesh,
    gather,
    match_partition_rules,
    shard,
    shard_sequence,
)

__all__ = [
    "BATCH",
    "EMBED",
    "EXPERT",
    "HEAD",
    "KV_HEAD",
    "LENGTH",
    "MLP",
    "VOCAB",
    "ColumnWise",
    "Mesh",
    "MixtureOfExperts",
    "PartitionSpec",
    "Replicated",
    "RowWise",
    "auto_partition_spec",
    "create_mesh",
    "gather",
    "llama_rules",
    "match_partition_rules",
    "shard",
    "shard_sequence",
]
