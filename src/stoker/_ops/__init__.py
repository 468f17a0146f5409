"""stoker's own operators, and the stand-ins that put them into a trace. Imports no Dynamo."""
