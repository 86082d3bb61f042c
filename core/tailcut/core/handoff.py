"""vLLM's protocol for handing a prompt's KV from one server to another.

1. The first leg is the request itself, unstreamed, for one token, with `FIELD` set to `KEEP_THE_KV`.
2. Its server, the producer, keeps the KV, and says where it is in the reply's `FIELD`.
3. The second leg is the whole request with that value. Its server, the consumer, pulls the KV and answers.

The consumer does not check that the KV belongs to its prompt, or that the producer still keeps it. Whoever
sends the second leg must make sure of both.
"""

FIELD = "kv_transfer_params"
KEEP_THE_KV = {"do_remote_decode": True}
LEASE_S = 30.0
"""How long a producer keeps the KV. After that it may hold another request's."""
RENEWED_LEASE_S = 20.0
"""A consumer that has the request, and has not yet pulled its KV, renews the lease for this long."""
RENEWS_EVERY_S = 5.0
HOST_VARIABLE = "VLLM_NIXL_SIDE_CHANNEL_HOST"
PORT_VARIABLE = "VLLM_NIXL_SIDE_CHANNEL_PORT"
"""Where a producer listens for its consumers."""
