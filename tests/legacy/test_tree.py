from collections import Counter, defaultdict, namedtuple

import pytest

import framework as fw

Point = namedtuple("Point", "x y")
TREE = {"b": [1, (2, None)], "a": Point(3, 4)}


def test_flatten_round_trip():
    leaves, structure = fw.tree.flatten(TREE)
    assert leaves == [1, 2, 3, 4]
    assert fw.tree.unflatten(structure, leaves) == TREE
    assert fw.tree.reduce(lambda a, b: a + b, TREE, 10) == 20


def test_paths_spell_the_way_to_each_leaf():
    assert fw.tree.leaves_with_path(TREE) == [
        ("['b'][0]", 1),
        ("['b'][1][0]", 2),
        ("['a'].x", 3),
        ("['a'].y", 4),
    ]


def test_map_matches_dicts_by_key():
    assert fw.tree.map(lambda a, b: a - b, {"u": 5, "v": 7}, {"v": 1, "u": 2}) == {"u": 3, "v": 6}


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"k": (1, 2)}, r"\['k'\] is a tuple of length 2, where a list of length 2"),
        ({"k": [1]}, "a list of length 1"),
        ({"j": [1, 2]}, r"keys \['j'\]"),
        ({"k": 1}, "is a leaf"),
    ],
)
def test_map_says_where_trees_differ(other, message):
    with pytest.raises(ValueError, match=message):
        fw.tree.map(max, {"k": [1, 2]}, other)


def test_broadcast_spreads_a_prefix():
    spread = fw.tree.broadcast({"a": None, "b": 7}, TREE, is_leaf=lambda node: node is None)
    assert spread == {"b": [7, (7, None)], "a": Point(None, None)}


@pytest.mark.parametrize("count", [3, 5])
def test_unflatten_refuses_another_number_of_leaves(count):
    with pytest.raises(ValueError, match=f"has 4 leaves, but {count} were given"):
        fw.tree.unflatten(fw.tree.structure(TREE), range(count))


def test_subclasses_of_dict_come_back_as_they_were():
    assert fw.tree.map(abs, Counter(a=-3)) == Counter(a=3)
    mapped = fw.tree.map(abs, defaultdict(list, a=-3))
    assert (mapped["a"], mapped["b"]) == (3, [])
