"""The Euler-Bernoulli beam. Its source is `framework/demo.py`, so that any install can run it."""

import sys

from framework.demo import main

if __name__ == "__main__":
    sys.exit(main())
