#!/usr/bin/env bash
# Runs a command with no network but a loopback of its own, where the machine allows that.
# Usage: scripts/loopback-only.sh COMMAND...
set -euo pipefail

isolate=(unshare --net)
((EUID == 0)) || isolate+=(--map-root-user)
PATH=$PATH:/usr/sbin:/sbin

if "${isolate[@]}" ip link set lo up 2>/dev/null; then
  exec "${isolate[@]}" sh -c 'ip link set lo up && exec "$@"' sh "$@"
fi
echo "This machine gives no network namespace, or lacks iproute2, so only vLLM's settings keep it on loopback." >&2
exec "$@"
