"""Devices as data: datasheets, profiles that were measured, and their files. Imports no torch."""
