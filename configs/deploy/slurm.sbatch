#!/bin/bash
# Usage: sbatch slurm.sbatch MODEL [FLAGS...]
#SBATCH --job-name=vllm
#SBATCH --gpus=1
#SBATCH --time=8:00:00
#SBATCH --output=vllm-%j.out
#SBATCH --error=vllm-%j.err
# A minute before the time limit, ask the server to drain.
#SBATCH --signal=B:TERM@60

# vLLM keeps the model and what it compiles in ~/.cache. If that has a small quota or is the node's own, export HF_HOME
# and VLLM_CACHE_ROOT as folders on shared storage before `sbatch`.

# A launch that fails prints a traceback, which a launcher that watches the .err file takes for the end of the job.
# So everything goes to the .out file, and the .err file gets only the line that says the server is up, or the verdict.
exec 3>&2 4> >(
  trap '' TERM
  while IFS= read -r line; do
    printf '%s\n' "$line"
    case $line in
      *"Application startup complete"*) printf '%s\n' "$line" >&3 ;;
      "vllm-ladder: giving up"* | "vllm-ladder: fatal"*) printf 'error: %s\n' "$line" >&3 ;;
    esac
  done
)
filter=$!
vllm-ladder serve "$@" 2>&4 3>&- 4>&- &
server=$!
exec 4>&-
# SIGHUP asks it to stop too, and does not count as a second request if Slurm has signalled it already.
trap 'kill -HUP "$server"' TERM INT
while kill -0 "$server" 2>/dev/null; do wait "$server"; done
wait "$server"
code=$?
# Slurm ends whatever outlives this script, and the filter may not have written the verdict yet.
wait "$filter"
exit "$code"
