"""The only code that touches MXNet's private state. Each change to MXNet gives its reason."""
