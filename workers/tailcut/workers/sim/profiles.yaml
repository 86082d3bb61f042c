# A step takes step_ms, plus token_ms for each token computed in it, plus kv_ms for each 1,000 tokens of KV.
# docs/performance.md says where these come from. Only h100-8b rests on published measurements.
h100-8b: {step_ms: 6.5, token_ms: 0.027, kv_ms: 0.044, kv_tokens: 467000, gpus: 1}
h100-8b-fp8: {step_ms: 4.1, token_ms: 0.017, kv_ms: 0.044, kv_tokens: 528000, gpus: 1}
h100-70b-fp8: {step_ms: 14.5, token_ms: 0.07, kv_ms: 0.055, kv_tokens: 215000, gpus: 2}
h200-8b: {step_ms: 5.0, token_ms: 0.027, kv_ms: 0.031, kv_tokens: 885000, gpus: 1}
h200-8b-fp8: {step_ms: 3.4, token_ms: 0.017, kv_ms: 0.031, kv_tokens: 946000, gpus: 1}
h200-70b-fp8: {step_ms: 16.1, token_ms: 0.12, kv_ms: 0.077, kv_tokens: 165000, gpus: 1}
b200-8b: {step_ms: 3.7, token_ms: 0.012, kv_ms: 0.018, kv_tokens: 1150000, gpus: 1}
b200-8b-fp8: {step_ms: 2.7, token_ms: 0.0075, kv_ms: 0.018, kv_tokens: 1210000, gpus: 1}
b200-70b-fp8: {step_ms: 10.4, token_ms: 0.053, kv_ms: 0.046, kv_tokens: 270000, gpus: 1}
