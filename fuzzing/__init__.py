"""Finding the compiler's faults. docs/compiler-faults.md explains the method."""
