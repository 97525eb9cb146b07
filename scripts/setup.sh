#!/usr/bin/env bash
# Creates .venv from the versions in constraints.txt, unless it is up to date. `dev` adds the test tools.
set -euo pipefail
cd "$(dirname "$0")/.."

# On Windows, this runs in Git Bash.
case $OSTYPE in msys* | cygwin*) bin=.venv/Scripts ;; *) bin=.venv/bin ;; esac
extra=${1:-}
wanted=$({ pwd -P; cat constraints.txt requirements-no-deps.txt pyproject.toml scripts/setup.sh; } | cksum)
for stamp in .venv/installed-dev ".venv/installed-$extra"; do
  [ -f "$stamp" ] && [ "$(cat "$stamp")" = "$wanted" ] && exit 0
done

if ! "$bin/python" -m pip --version >/dev/null 2>&1; then
  found=
  for python in ${PYTHON:+"$PYTHON"} python3 python python3.11 python3.12 python3.13; do
    if "$python" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' 2>/dev/null; then
      found=$python
      break
    fi
  done
  if [ -z "$found" ]; then
    echo "evopuffer needs Python 3.11 to 3.13; install one, or set PYTHON to its path" >&2
    exit 1
  fi
  "$found" -m venv .venv
fi

echo "Installing evopuffer into .venv. This takes a few minutes, once." >&2
install() {
  "$bin/python" -m pip install "$@" >>.venv/install.log 2>&1 && return
  tail -n 30 .venv/install.log >&2
  echo "The installation failed; the whole log is in .venv/install.log" >&2
  if grep -qiE "(fail|error).*tinyscaler" .venv/install.log; then
    echo "AgileRL needs tinyscaler, which has no wheel for this system and Python. See docs/troubleshooting.md." >&2
  fi
  exit 1
}
: >.venv/install.log
install --constraint constraints.txt --editable ".${extra:+[$extra]}"
if [ "$extra" = dev ]; then
  install --no-deps --only-binary :all: --requirement requirements-no-deps.txt
fi
echo "$wanted" >".venv/installed-$extra"
