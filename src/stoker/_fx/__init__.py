"""Graphs to and from FX, and running them uncompiled. Imports no Dynamo."""
