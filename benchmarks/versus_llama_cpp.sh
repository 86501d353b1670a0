#!/usr/bin/env bash
# Times Tokenmill and llama.cpp on the same GGUF file, over HTTP, in alternating rounds.
#
#   benchmarks/versus_llama_cpp.sh TIMER LLAMA_SERVER MODEL.gguf [timer options]
#
# TIMER is the side-by-side timer that docs/performance.md describes. llama.cpp gets the settings that served it best.
set -euo pipefail
timer=${1:?the timer} peer=${2:?llama-server} model=${3:?a GGUF file}
threads=${THREADS:-2}

python3 "$timer" "${@:4}" \
  "tokenmill=tokenmill serve $model --port {port} --threads $threads --max-concurrent 16 --kv-cache-tokens 8192" \
  "llama.cpp=$peer -m $model --port {port} -t $threads -np 16 -c 8192 -kvu -fa on -cram 0"
