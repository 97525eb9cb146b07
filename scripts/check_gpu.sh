#!/usr/bin/env bash
# Runs the GPU tests and then the benchmarks, and ends in one table. It installs nothing, and needs no network.
# `--device cpu` runs the same in small. Any further arguments go to scripts/benchmarks/device.py.
set -euo pipefail
cd "$(dirname "$0")/.."

device=cuda
if [ "${1:-}" = --device ]; then
  device=${2:?--device takes cpu or cuda}
  shift 2
fi
python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"

if [ "$device" = cpu ]; then
  tests=(tests/device/test_graphs.py -k "cpu and mlp")
  set -- --small "$@"
elif "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  tests=(tests/device tests/learners tests/ppo/test_exploration.py -k cuda)
else
  echo "error: the PyTorch of $python finds no GPU; set PYTHON to one with CUDA, or pass --device cpu" >&2
  exit 1
fi

outcome=passed
"$python" -m pytest -q --tb=short "${tests[@]}" || outcome=FAILED
"$python" scripts/benchmarks/device.py --device "$device" --tests "$outcome" "$@"
[ "$outcome" = passed ]
