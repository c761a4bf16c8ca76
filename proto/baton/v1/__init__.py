"""The public gRPC API: `inference.proto`, and the stubs generated from it."""
