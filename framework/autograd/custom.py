"""Where released pickles find the op behind a traced `PyLayer`."""

from framework.control.custom_derivative import pylayer as pylayer
