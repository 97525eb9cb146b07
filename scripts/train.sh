#!/usr/bin/env bash
# `python train_population.py` in the project's own virtual environment, which it creates on first use.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
bash "$root/scripts/setup.sh"
PATH="$root/.venv/bin:$root/.venv/Scripts:$PATH"
exec python "$root/train_population.py" "$@"
