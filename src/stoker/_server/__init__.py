"""The HTTP process: routes and jobs. Imports no torch."""
