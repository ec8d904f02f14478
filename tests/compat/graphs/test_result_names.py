"""Inside a function, each result of an op is found by its name."""

import pytest
from graph_support import assert_graph_parity
from support import randn

import torchtfutil as tfutil
from torchtfutil.compat.graphs import op_support
from torchtfutil.compat.graphs.result_names import RESULT_NAMES
from torchtfutil.compat.ops.registry import CONVERTERS


def test_the_names_are_tensorflows_and_no_supported_op_lacks_them():
    from tensorflow.python.framework import op_def_registry

    for op in (*CONVERTERS, *op_support.STRUCTURAL, *RESULT_NAMES):
        results = getattr(op_def_registry.get(op), "output_arg", [])  # a plug-in's op has none
        if op.startswith("Parse"):  # it is refused unless all results are dense, and of one name
            continue
        if len(results) > 1 or (results and op in RESULT_NAMES):
            assert RESULT_NAMES.get(op) == [each.name for each in results], op
            assert not any(x.number_attr or x.type_list_attr for x in results[:-1]), op


def test_results_of_unknown_order_are_not_taken_for_one(tmp_path, monkeypatch):
    def build(tf, x):
        return tf.function(lambda x: tf.nn.top_k(x, 2), autograph=False)(x)

    assert_graph_parity(tmp_path, build, randn(2, 5))
    monkeypatch.delitem(RESULT_NAMES, "TopKV2")
    with pytest.raises(tfutil.Error, match=r"TopKV2\) has no output"):
        assert_graph_parity(tmp_path, build, randn(2, 5))
