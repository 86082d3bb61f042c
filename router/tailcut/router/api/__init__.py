"""The ports: HTTP and gRPC for clients, and the admin port. A client's call goes on to `request`."""
