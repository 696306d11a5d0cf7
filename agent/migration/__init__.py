"""NVIDIA's Helm values and ClusterPolicies, as our chart's values, with an account of every key."""
