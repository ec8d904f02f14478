"""`tf.train.Example` and its parts, apart from those of any TensorFlow in the same process."""

from typing import Any

from torchtfutil.compat.formats.wire import message_classes

_LAYOUT = {
    "BytesList": ["repeated bytes value 1"],
    "FloatList": ["repeated float value 1"],
    "Int64List": ["repeated int64 value 1"],
    "Feature": [
        "oneof BytesList bytes_list 1",
        "oneof FloatList float_list 2",
        "oneof Int64List int64_list 3",
    ],
    "Features": ["map Feature feature 1"],
    "FeatureList": ["repeated Feature feature 1"],
    "FeatureLists": ["map FeatureList feature_list 1"],
    "Example": ["Features features 1"],
    "SequenceExample": ["Features context 1", "FeatureLists feature_lists 2"],
}
CLASSES: dict[str, Any] = message_classes("tensorflow", _LAYOUT, "proto3")
for _name, _kind in CLASSES.items():  # so that pickle finds them, as worker processes need
    _kind.__module__, globals()[_name] = __name__, _kind
