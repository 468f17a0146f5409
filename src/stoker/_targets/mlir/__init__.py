"""What IREE and XLA share: a graph as a pure function of a few primitives, and calling one.

`plan` and `call` run in the client. The rest runs in the worker.
"""
