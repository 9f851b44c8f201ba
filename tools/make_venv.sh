#!/usr/bin/env bash
# make_venv.sh PYTHON VENV TORCH: makes the development environment. A torch that VENV has is kept.
# It shares nothing with PYTHON's own packages, or pip would leave out the commands of those.
set -euo pipefail
python=$1 venv=$2 torch=$3

[ -x "$venv/bin/python" ] || "$python" -m venv "$venv"
print_version='from importlib.metadata import version; print(version("torch"))'
if version=$("$venv/bin/python" -c "$print_version" 2>/dev/null); then torch="torch==$version"; fi

echo "Installing $torch and the development tools into $venv"
"$venv/bin/python" -m pip install --quiet 'pip>=23.1' "$torch" -r requirements-dev.txt
# For the packaging tests, whose environments and isolated builds must not reach the network.
"$venv/bin/python" -m pip download --quiet --dest "$venv/wheels" pip scikit-build-core cmake ninja
