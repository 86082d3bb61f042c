#!/bin/sh
# Start `tailcut up`, then run: sh examples/clients/grpcurl.sh [ADDRESS]
set -e
for method in Predict Generate; do
  grpcurl -plaintext -d '{"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 8}' \
    "${1:-127.0.0.1:50051}" tailcut.v1.Inference/$method
done
