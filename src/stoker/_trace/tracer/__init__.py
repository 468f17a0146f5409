"""What runs only in the tracing child. Nothing else in `_trace` imports Dynamo."""
