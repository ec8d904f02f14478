"""The walker over nested structures, against `tf.nest`."""

from collections import OrderedDict, defaultdict, namedtuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchtfutil import EasyDict
from torchtfutil.base.structures import TUPLES, leaves, map_leaves
from torchtfutil.compat.ir import supervisor
from torchtfutil.compat.ops import nests
from torchtfutil.compat.runtime.arguments import KWARGS

Pair = namedtuple("Pair", "second first")


def _containers(parts):
    lists = st.lists(parts, max_size=3)
    dicts = st.dictionaries(st.sampled_from("cabd"), parts, max_size=3)
    kinds = (lists.map(tuple), dicts.map(EasyDict), dicts.map(OrderedDict))
    return st.one_of(lists, dicts, st.builds(Pair, parts, parts), *kinds)


TREES = st.recursive(st.integers(0, 99) | st.sampled_from([None, "text"]), _containers)


def outline(tree):
    """With the classes and the order of the keys, which `==` ignores."""
    if isinstance(tree, dict):
        return type(tree), [(key, outline(each)) for key, each in tree.items()]
    return (type(tree), list(map(outline, tree))) if isinstance(tree, list | tuple) else tree


@pytest.fixture(scope="module")
def nest():
    from real_tensorflow import v1 as tf

    return tf.nest


@given(TREES)
def test_walks_and_rebuilds_as_tensorflow_does(nest, tree):
    flat = nest.flatten(tree)
    numbered = nest.pack_sequence_as(tree, list(range(len(flat))))
    boxed = nest.map_structure(lambda leaf: [leaf], tree)
    with supervisor.supervised("N", trusted=False):
        assert nests.flatten(tree) == flat
        assert outline(nests.pack(tree, range(len(flat)))) == outline(numbered)
        assert nests.NEST.matching(tree, boxed) == [[leaf] for leaf in flat]
    for walk in (map_leaves, KWARGS.map):
        assert outline(walk(lambda leaf: [leaf], tree)) == outline(boxed)
    seen = []
    map_leaves(seen.append, numbered)
    assert leaves(numbered) == list(KWARGS.leaves(numbered)) == seen
    assert sorted(seen) == list(range(len(flat)))


def test_only_tf_nest_sorts_keys():
    assert leaves({"b": 1, "a": [2, 3]}) == [1, 2, 3]


def test_the_arguments_of_nodes_become_tuples_and_dicts_stay_closed():
    assert outline(TUPLES.map(str, [Pair(1, [2]), {}])) == outline((("1", ("2",)), "{}"))


def test_keyword_arguments_run_no_code_of_their_classes():
    def fail(*args):
        raise AssertionError

    members = dict.fromkeys(("__iter__", "items", "values"), fail)
    closed = [type("Own", (base,), members)() for base in (list, tuple, dict)]
    own_pair = type("OwnPair", (Pair,), {"__new__": fail, "_make": fail})
    given = {"a": closed, "b": tuple.__new__(own_pair, (1, 2)), "c": defaultdict(list, k=3)}
    copied = KWARGS.map(id, given)
    assert copied["a"] == list(map(id, closed))
    assert (type(copied["b"]), copied["c"].default_factory) == (own_pair, list)


def test_tf_nest_rebuilds_a_named_tuple_with_its_constructor(nest):
    class Summed(Pair):
        def __init__(self, second, first):
            self.total = second + first

    with supervisor.supervised("N", trusted=False):
        for walk in (nest.map_structure, nests.map_structure):
            assert walk(abs, Summed(-1, 2)).total == 3


def test_a_structure_that_doubles_is_charged_to_the_budget(monkeypatch):
    monkeypatch.setattr(supervisor.limits, "source_steps", 1000)
    tree = [0]
    for _ in range(16):
        tree = [tree, tree]
    with pytest.raises(supervisor.Refusal, match="1,000"), supervisor.supervised("N", False):
        nests.flatten(tree)
