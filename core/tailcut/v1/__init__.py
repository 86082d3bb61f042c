"""The gRPC API, generated from inference.proto. Public."""
