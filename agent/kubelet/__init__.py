"""gRPC with the kubelet and its container runtime. Only this package imports grpclib."""
