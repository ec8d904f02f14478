"""tensorpack's towers: one function run several times, with shared or separate variables."""

from torchtfutil.state.collection_store import GraphKeys
from torchtfutil.towers.contexts import (
    MOVING_SUMMARY_OPS_KEY,
    BaseTowerContext,
    PredictTowerContext,
    TowerContext,
    TrainTowerContext,
    get_current_tower_context,
)
from torchtfutil.towers.handles import TowerTensorHandle, TowerTensorHandles
from torchtfutil.towers.named_tensors import (
    add_to_collection,
    clear_collection,
    get_collection,
    identity,
)
from torchtfutil.towers.placement import device
from torchtfutil.towers.specs import TensorSpec
from torchtfutil.towers.tower_function import TowerFunc, TowerFuncWrapper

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
