"""What a router tells about its requests: metrics, traces and the request log. None holds a prompt or a
key."""
