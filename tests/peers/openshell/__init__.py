"""A double of the OpenShell gateway, for the real ShoreGuard server to talk to."""
