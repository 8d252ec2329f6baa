# shellcheck shell=bash
# What every script here shares.
set -euo pipefail

ROOT=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
export ROOT
export CARDINAL_TOOLS=${CARDINAL_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/cardinal}
export PATH=$CARDINAL_TOOLS/conda/bin:$CARDINAL_TOOLS/venv/bin:$PATH:/usr/sbin:/sbin

say() { printf '\n==> %s\n' "$*" >&2; }

fail() {
  echo "error: $*" >&2
  exit 1
}

cannot_host() {
  fail "this machine cannot host the throwaway cluster: $*.
  To try Cardinal with no cluster: cargo run -- run -f examples/laptop
  To install it on a cluster of yours: helm install cardinal charts/cardinal (see docs/install.md)
  To run the tests that need no cluster: cargo test"
}

as_root() {
  if ((EUID == 0)); then
    "$@"
  else
    sudo --preserve-env=CARDINAL_TOOLS,CARDINAL_CLUSTER,CARDINAL_PATIENCE,CARGO_TARGET_DIR,AUDIT_TASKS,AUDIT_FAULTS,AUDIT_SEED,TERM "$@"
  fi
}

usage() {
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" >&2
  exit 2
}
