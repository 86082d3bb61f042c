"""The Kubernetes API, and the kinds of object that Tailcut handles."""
