"""Every op of the library, to order four, from the samples that it declares."""

import pytest

from framework.testing.registry_check import check_registered
from tests.registry import library_ops


@pytest.mark.parametrize("op_name", library_ops())
def test_op_to_order_4(op_name):
    check_registered(op_name, order=4)
