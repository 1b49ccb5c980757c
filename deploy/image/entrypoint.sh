#!/bin/sh
# Numba does not read a cache that it cannot write to, so each container gets its own copy of the kernels.
set -eu
if ! { mkdir -p "$NUMBA_CACHE_DIR" && cp -R "$(dirname "$0")/kernels/." "$NUMBA_CACHE_DIR"; }; then
  echo "dasktree: error: user $(id -u) cannot write to $NUMBA_CACHE_DIR. Mount a writable volume at /scratch." >&2
  exit 1
fi
exec "$@"
