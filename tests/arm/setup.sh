#!/usr/bin/env bash
# setup.sh FOLDER PYTHON
# Unpacks QEMU and an AArch64 Python from Debian's archive into FOLDER, with the packages of PYTHON that a
# run needs. It needs no root, installs nothing, and does nothing if the folder is up to date.
set -euo pipefail
folder=$(realpath --canonicalize-missing "$1")
python=$2

download() { # architecture, packages
  local state=$folder/apt/$1
  mkdir -p "$state"/{lists,archives}/partial
  : >"$state/status"
  local options=(-qq -oAPT::Architecture="$1" -oAPT::Architectures="$1" -oAPT::Sandbox::User="$(id -un)"
    -oDir::State::Lists="$state/lists" -oDir::State::Status="$state/status" -oDir::Cache="$state")
  apt-get "${options[@]}" update || true # Other sources may lack the architecture. A missing package fails next.
  apt-get "${options[@]}" install --yes --download-only --no-install-recommends "${@:2}"
}

if [[ ! -x $folder/qemu-aarch64-static ]]; then
  host=$(dpkg --print-architecture)
  download arm64 python3 libstdc++6
  for package in "$folder"/apt/arm64/archives/*.deb; do dpkg --extract "$package" "$folder/root"; done
  download "$host" qemu-user-static
  for package in "$folder/apt/$host"/archives/qemu-user*.deb; do
    dpkg --fsys-tarfile "$package" | tar --extract --directory "$folder/apt" --wildcards './usr/bin/qemu-aarch64*'
  done
  cp --dereference "$folder/apt/usr/bin/qemu-aarch64-static" "$folder"
  rm -r "$folder/apt"
fi

# The same versions on both sides: programs travel as pickles, and the cache's keys hold LLVM's version.
wanted=$("$python" -m pip list --format freeze --disable-pip-version-check |
  grep -iE '^(flatbuffers|llvmlite|ml.dtypes|numpy|platformdirs)==')
if [[ $wanted != "$(cat "$folder/site/versions.txt" 2>/dev/null)" ]]; then
  rm -rf "$folder/site"
  version=$(readlink "$folder/root/usr/bin/python3")
  "$python" -m pip install --quiet --disable-pip-version-check --no-deps --target "$folder/site" --only-binary=:all: \
    --python-version "${version#python}" --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 $wanted
  echo "$wanted" >"$folder/site/versions.txt"
fi
