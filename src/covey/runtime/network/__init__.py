"""The gRPC link, always under mutual TLS. Each member dials out and holds one stream open."""

import os

# gRPC would print a line for each failed handshake. Covey words those failures itself.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
