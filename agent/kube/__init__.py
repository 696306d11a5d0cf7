"""The Kubernetes API. Only this package imports kubernetes-asyncio."""
