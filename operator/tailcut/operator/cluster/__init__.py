"""What the operator knows of the cluster and of the routers, and how it writes to Kubernetes."""
