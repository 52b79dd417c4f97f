"""What the exporters share: tracing a function, and leaving some of its sizes free."""
