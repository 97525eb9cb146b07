#!/usr/bin/env bash
# pytest in the project's own virtual environment, which it creates on first use.
set -euo pipefail
cd "$(dirname "$0")/.."
bash scripts/setup.sh dev
exec .venv/bin/python -m pytest --numprocesses 2 "$@"
