"""Replicas that are the pods of Knative revisions."""
