"""Where Inductor differs from eager, and what stoker does about it. `table` lists it all."""
