"""A boxd server on the official SDK's generated messages."""
