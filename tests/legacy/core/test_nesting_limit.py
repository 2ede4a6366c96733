"""Containers past the nesting limit are refused by name, and never overflow Python's stack."""

import pytest

import framework as fw


def nested(depth):
    tree = fw.ones([])
    for _ in range(depth):
        tree = [tree]
    return tree


@pytest.mark.parametrize(
    "take", [fw.to_tensor, fw.tree.leaves, fw.jit.to_static(lambda tree: tree)]
)
def test_a_container_too_deep_or_holding_itself_is_refused(take):
    cycle = []
    cycle.append(cycle)
    for tree in (nested(65), nested(5000), cycle):
        with pytest.raises(ValueError, match="limit of 64"):
            take(tree)


def test_a_container_at_the_limit_is_taken():
    assert len(fw.tree.leaves(nested(64))) == 1
    # A call adds levels of its own around the arguments.
    assert fw.jit.to_static(lambda tree: fw.tree.leaves(tree)[0] * 2)(nested(60)).item() == 2
