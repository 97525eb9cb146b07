#!/usr/bin/env bash
# pytest in the project's own virtual environment, which it creates on first use.
set -euo pipefail
cd "$(dirname "$0")/.."
bash scripts/setup.sh dev
PATH="$PWD/.venv/bin:$PWD/.venv/Scripts:$PATH"
# The tests start hundreds of interpreters, which may be set not to save bytecode themselves.
python -m compileall -q evopuffer
# Each of pytest's processes would compile the same kernels. These runs do so once, while they collect the tests.
(
  folder=$(mktemp -d)
  for memory in none lstm; do
    python -m evopuffer train CartPole-v1 --train.total_steps 5e3 --network.recurrent $memory \
      --train.run_dir "$folder/$memory" >/dev/null 2>&1 || true
  done
  rm -r "$folder"
) &
# Some tests wait for timeouts and signals, so a third process keeps two cores busy.
exec python -m pytest --numprocesses 3 --dist worksteal "$@"
