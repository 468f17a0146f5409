"""AOTInductor's generated code, linked to a small runtime of stoker's own."""
