"""One share of the registry; conftest.py deals it out evenly to the files of this name."""

from framework.testing.registry_check import check_registered


def test_op_to_order_4(op_name):
    check_registered(op_name, order=4)
