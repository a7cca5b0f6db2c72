"""How programs are compiled and run: threads, padding, tracing and XLA. No statistics."""
