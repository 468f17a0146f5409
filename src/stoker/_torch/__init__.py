"""Every private name of torch's that stoker uses, and every patch, behind names of stoker's own.

Nothing outside this folder depends on torch's version. docs/torch-versions.md has the steps for a
new one.
"""
