"""Dynamo's guards in a form that is sound in another process."""
