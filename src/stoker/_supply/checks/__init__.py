"""Comparing new native code with the uncompiled graph, before its results are used."""
