#!/bin/sh
# Installs the working tree from a wheel and from a git URL, each into a new environment, and runs
# the demo there, outside the checkout. The argument is the interpreter.
set -eu
python=$1
checkout=$(cd "$(dirname "$0")/.." && pwd)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
unset PYTHONPATH
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_QUIET=1 TQDM_DISABLE=1

# A repository of its own, so that changes which are not committed yet are tested too.
git init --quiet --bare primgrad.git
snapshot() { git -C "$checkout" --git-dir "$folder/primgrad.git" --work-tree . "$@"; }
snapshot add --all
snapshot -c user.name=test -c user.email= commit --quiet --message Snapshot
url="git+file://localhost$folder/primgrad.git"

# The wheel goes without extras, so that the demo also runs on the dependencies alone.
"$python" -m venv from-wheel
from-wheel/bin/python -m pip wheel --no-deps "$url"
from-wheel/bin/python -m pip install primgrad-*.whl
from-wheel/bin/python -m framework demo

"$python" -m venv from-git
from-git/bin/python -m pip install "primgrad[plot] @ $url"
from-git/bin/python -m framework demo
test -s beam.png
