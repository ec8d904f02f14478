"""tensorpack's towers: one function run several times, with shared or separate variables."""

from torchtfutil.collection_store import GraphKeys
from torchtfutil.specs import TensorSpec
from torchtfutil.towers.contexts import (
    MOVING_SUMMARY_OPS_KEY,
    BaseTowerContext,
    PredictTowerContext,
    TowerContext,
    TrainTowerContext,
    get_current_tower_context,
)
from torchtfutil.towers.functions import TowerFunc, TowerFuncWrapper
from torchtfutil.towers.handles import TowerTensorHandle, TowerTensorHandles
from torchtfutil.towers.lookup import add_to_collection, clear_collection, get_collection, identity
from torchtfutil.towers.placement import device

__all__ = [
    "MOVING_SUMMARY_OPS_KEY",
    "BaseTowerContext",
    "GraphKeys",
    "PredictTowerContext",
    "TensorSpec",
    "TowerContext",
    "TowerFunc",
    "TowerFuncWrapper",
    "TowerTensorHandle",
    "TowerTensorHandles",
    "TrainTowerContext",
    "add_to_collection",
    "clear_collection",
    "device",
    "get_collection",
    "get_current_tower_context",
    "identity",
]
