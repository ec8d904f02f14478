"""The names of ops' results, by which the body of a function refers to them.

A test compares this table with TensorFlow's definitions, and demands a line for each supported op
that has several names. A list of results, such as that of `Split`, has one name.
"""

_STATISTICS = "y batch_mean batch_variance reserve_space_1 reserve_space_2 reserve_space_3"
_SLOPES = "x_backprop scale_backprop offset_backprop"
_BY_OPS = {
    "BlockLSTM BlockLSTMV2 LSTMBlockCell": "i cs f o ci co h",
    "BroadcastGradientArgs": "r0 r1",
    "CombinedNonMaxSuppression": "nmsed_boxes nmsed_scores nmsed_classes valid_detections",
    "CTCGreedyDecoder": "decoded_indices decoded_values decoded_shape log_probability",
    "CudnnRNN": "output output_h output_c reserve_space",
    "CudnnRNNV2 CudnnRNNV3": "output output_h output_c reserve_space host_reserved",
    "DecodeWav": "audio sample_rate",
    "FusedBatchNorm FusedBatchNormV2": _STATISTICS.rpartition(" ")[0],
    "FusedBatchNormGrad FusedBatchNormGradV2": f"{_SLOPES} reserve_space_3 reserve_space_4",
    "FusedBatchNormGradV3": f"{_SLOPES} reserve_space_4 reserve_space_5",
    "FusedBatchNormV3": _STATISTICS,
    "GRUBlockCell": "r u c h",
    "ListDiff": "out idx",
    "LogMatrixDeterminant": "sign log_abs_determinant",
    "MaxPoolWithArgmax": "output argmax",
    "Merge RefMerge": "output value_index",
    "NonMaxSuppressionV4": "selected_indices valid_outputs",
    "NonMaxSuppressionV5": "selected_indices selected_scores valid_outputs",
    "Qr": "q r",
    "SampleDistortedBoundingBox SampleDistortedBoundingBoxV2": "begin size bboxes",
    "SelfAdjointEigV2": "e v",
    "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits": "loss backprop",
    "SparseSlice": "output_indices output_values output_shape",
    "StringSplit StringSplitV2": "indices values shape",
    "Svd": "s u v",
    "Switch RefSwitch": "output_false output_true",
    "TensorArrayConcat TensorArrayConcatV2 TensorArrayConcatV3": "value lengths",
    "TensorArrayV3": "handle flow",
    "TensorListConcat TensorListConcatV2": "tensor lengths",
    "TensorListPopBack": "output_handle tensor",
    "TopK TopKV2": "values indices",
    "Unique UniqueV2": "y idx",
    "UniqueWithCounts UniqueWithCountsV2": "y idx count",
}
RESULT_NAMES = {op: names.split() for ops, names in _BY_OPS.items() for op in ops.split()}
# Beyond an op's results, so that whatever needs a result of unknown place is refused.
_UNKNOWN = 1000


def first_result(known: list[str], name: str, seen: dict[str, int]) -> int:
    """The number of the first result that has this name.

    An op that is not in the table has one name, which `seen` keeps. Any further name gets a number
    that no result has.
    """
    if known:
        return known.index(name) if name in known else _UNKNOWN
    return seen.setdefault(name, len(seen) * _UNKNOWN)
