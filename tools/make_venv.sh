#!/usr/bin/env bash
# make_venv.sh PYTHON VENV TORCH: makes the development environment.
# A torch that PYTHON already has is shared, which saves several GB; otherwise TORCH is installed.
set -euo pipefail
python=$1 venv=$2 torch=$3

installed_torch() { "$1" -c 'from importlib.metadata import version; print(version("torch"))' 2>/dev/null; }

[ -x "$venv/bin/python" ] || "$python" -m venv "$venv"
if ! installed_torch "$venv/bin/python" >/dev/null && installed_torch "$python" >/dev/null; then
  packages=$("$venv/bin/python" -c 'import site; print(site.getsitepackages()[0])')
  dirname "$("$python" tools/torch_pin.py)" >"$packages/shared-torch.pth"
fi
if version=$(installed_torch "$venv/bin/python"); then torch="torch==$version"; fi

echo "Installing $torch and the development tools into $venv"
"$venv/bin/python" -m pip install --quiet 'pip>=23.1' "$torch" -r requirements-dev.txt
# For the packaging tests, whose isolated builds must not reach the network.
"$venv/bin/python" -m pip download --quiet --dest "$venv/wheels" scikit-build-core cmake ninja
