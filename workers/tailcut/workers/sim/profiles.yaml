# The terms of a step are described in profile.py. `make bench ONLY=profiles` fits them, and gives their error.
h100-8b: {step_ms: 6.05, token_ms: 0.0116, prefill_ms: 0.0157, kv_ms: 0.0457, pairs_ms: 0.8, kv_tokens: 467000, gpus: 1}
h100-8b-fp8: {step_ms: 4.25, token_ms: 0.0111, prefill_ms: 0.0122, kv_ms: 0.0433, pairs_ms: 0.792, kv_tokens: 528000, gpus: 1}
h100-70b-fp8: {step_ms: 16, token_ms: 0.0357, prefill_ms: 0.0626, kv_ms: 0.0665, pairs_ms: 1.99, kv_tokens: 215000, gpus: 2}
h200-8b: {step_ms: 4.66, token_ms: 0.0122, prefill_ms: 0.0161, kv_ms: 0.0313, pairs_ms: 0.806, kv_tokens: 885000, gpus: 1}
h200-8b-fp8: {step_ms: 3.63, token_ms: 0.0113, prefill_ms: 0.0109, kv_ms: 0.0307, pairs_ms: 0.8, kv_tokens: 946000, gpus: 1}
h200-70b-fp8: {step_ms: 20.5, token_ms: 0.0519, prefill_ms: 0.0854, kv_ms: 0.102, pairs_ms: 4.13, kv_tokens: 165000, gpus: 1}
b200-8b: {step_ms: 3.3, token_ms: 0.00448, prefill_ms: 0.00827, kv_ms: 0.0186, pairs_ms: 0.412, kv_tokens: 1150000, gpus: 1}
b200-8b-fp8: {step_ms: 3.17, token_ms: 0.00243, prefill_ms: 0.00682, kv_ms: 0.0183, pairs_ms: 0.408, kv_tokens: 1210000, gpus: 1}
b200-70b-fp8: {step_ms: 15.5, token_ms: 0.0285, prefill_ms: 0.0476, kv_ms: 0.0542, pairs_ms: 2.01, kv_tokens: 270000, gpus: 1}
# Not fitted to kernels, but to published latencies of vLLM in service, which are slower.
h100-8b-served: {step_ms: 6.5, token_ms: 0.027, prefill_ms: 0.027, kv_ms: 0.044, pairs_ms: 1, kv_tokens: 467000, gpus: 1}
