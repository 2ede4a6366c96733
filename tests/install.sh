#!/bin/sh
# Installs the last commit from a wheel and from a git URL, each into a new environment, and runs
# the demo there, outside the checkout. The argument is the interpreter.
set -eu
python=$1
url="git+file://localhost$(cd "$(dirname "$0")/.." && pwd)"
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
unset PYTHONPATH
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_QUIET=1 TQDM_DISABLE=1

# The wheel goes without extras, so that the demo also runs on the dependencies alone.
"$python" -m venv from-wheel
from-wheel/bin/python -m pip wheel --no-deps "$url"
from-wheel/bin/python -m pip install primgrad-*.whl
from-wheel/bin/python -m framework demo

"$python" -m venv from-git
from-git/bin/python -m pip install "primgrad[plot] @ $url"
from-git/bin/python -m framework demo
test -s beam.png
