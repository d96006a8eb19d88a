#!/usr/bin/env bash
# setup.sh FOLDER PYTHON
# Unpacks Wine from Debian's archive and a Windows Python from conda-forge into FOLDER, and has the pip of PYTHON
# add the wheels that the tests need. It needs no root, installs nothing, and skips each part that is up to date.
set -euo pipefail
folder=$(realpath --canonicalize-missing "$1")
python=$2
here=$(dirname "$0")
version=3.11

if [[ ! -x $folder/wine/usr/lib/wine/wine64-preloader ]]; then
  rm -rf "$folder"/{apt,prefix,wine}
  mkdir -p "$folder"/apt/{lists,archives}/partial
  options=(-qq -oAPT::Sandbox::User="$(id -un)" -oDebug::NoLocking=1
    -oDir::State::Lists="$folder/apt/lists" -oDir::Cache="$folder/apt")
  apt-get "${options[@]}" update
  # These four, even if they are installed, and whichever of their libraries this machine lacks. Without the
  # preloader, a program cannot start if the heap's random place covers an address that Windows has fixed.
  apt-get "${options[@]}" install --yes --download-only --no-install-recommends --reinstall \
    wine64 wine64-preloader libwine libz-mingw-w64 >/dev/null
  for package in "$folder"/apt/archives/*.deb; do dpkg --extract "$package" "$folder/apt/root"; done
  # Debian's script looks for the server in /usr, and its installer marks a copy of zlib as a part of Wine.
  usr=$folder/apt/root/usr
  mv "$usr"/lib/wine/{wineserver64,wineserver}
  zlib=$usr/lib/x86_64-linux-gnu/wine/x86_64-windows/zlib1.dll
  cp "$usr/x86_64-w64-mingw32/lib/zlib1.dll" "$zlib"
  printf 'Wine builtin DLL' | dd of="$zlib" bs=32 oflag=seek_bytes seek=64 conv=notrunc,sync status=none
  mv "$folder/apt/root" "$folder/wine"
  rm -r "$folder/apt"
fi

if [[ ! -f $folder/prefix/ready ]]; then
  NNJIT_WINDOWS_FOLDER=$folder "$here/wine" winecfg -v win10
  touch "$folder/prefix/ready"
fi

if [[ ! -f $folder/python/ready ]]; then
  rm -rf "$folder/python"
  micromamba create --quiet --yes --root-prefix "$folder/conda" --prefix "$folder/python" --platform win-64 \
    --override-channels --channel conda-forge "python=$version"
  rm -r "$folder/conda"
  touch "$folder/python/ready"
fi

# The newest typer needs a DLL that Wine 8 lacks. pip judges markers by this machine, and would omit colorama.
wanted=$(
  "$python" "$here/../requirements.py"
  "$python" "$here/../requirements.py" --lowest | grep ^typer
  printf '%s\n' colorama pytest pytest-timeout pytest-xdist
)
if [[ $wanted != "$(cat "$folder/site/requirements.txt" 2>/dev/null)" ]]; then
  rm -rf "$folder/site"
  "$python" -m pip install --quiet --disable-pip-version-check --no-compile --target "$folder/site" \
    --only-binary=:all: --python-version "$version" --platform win_amd64 $wanted
  echo "$wanted" >"$folder/site/requirements.txt"
fi
