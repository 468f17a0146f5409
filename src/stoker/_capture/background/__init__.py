"""`stoker.compile`: tracing in a forked child, and running the saved trace without Dynamo.

`child` and `guard_source` run only in the child. The rest runs in the user's process.
"""
