#!/bin/sh
# Unpacks an AArch64 Python with the project's dependencies, and its emulator, into a new folder.
# It needs Debian 12's package sources and no root, and changes nothing outside that folder.
#
# Usage: install.sh PYTHON FOLDER, where PYTHON is this machine's own, with pip.
set -eu
python=$(realpath --no-symlinks "$1")
folder=$(realpath -m "$2")
scripts=$(dirname "$(realpath "$0")")
host=$(dpkg --print-architecture)

mkdir -p "$folder/apt/lists/partial" "$folder/apt/archives/partial"
cd "$folder/apt/archives"

# With a state of its own in which nothing is installed, apt fetches every dependency.
# The system's hooks are cleared because they write to the system's folders.
cat > ../apt.conf <<CONFIG
Dir::State "$folder/apt";
Dir::State::status "/dev/null";
Dir::Cache "$folder/apt";
APT::Architecture "arm64";
APT::Architectures { "arm64"; "$host"; };
#clear APT::Update;
CONFIG
apt-get -qq -c ../apt.conf update
apt-get -qq -c ../apt.conf install --download-only --no-install-recommends python3.11 libstdc++6
apt-get -qq -c ../apt.conf download "qemu-user-static:$host"
for package in *.deb; do
    dpkg-deb --extract "$package" "$folder/root"
done

"$python" -m pip install --quiet --disable-pip-version-check --no-compile --only-binary :all: \
    --python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    --target "$folder/root/usr/lib/python3/dist-packages" --editable "$scripts/../..[dev]"

cp "$scripts/python" "$folder/root/usr/bin/python"
# LLVM learns the processor's features from this file, and would otherwise read the host's.
install -D -m 644 "$scripts/cpuinfo" "$folder/root/proc/cpuinfo"
