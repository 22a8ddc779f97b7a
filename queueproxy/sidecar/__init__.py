"""The sidecar program: what Knative expects of its queue-proxy."""
