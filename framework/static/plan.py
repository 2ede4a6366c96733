"""The former path of `framework.programs.fetch_plan`."""

import sys

from framework.programs import fetch_plan
from framework.programs.fetch_plan import Plan as Plan
from framework.programs.fetch_plan import read_capture as read_capture

sys.modules[__name__] = fetch_plan
