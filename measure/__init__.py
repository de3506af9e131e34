"""Build, check and time programs in worker processes. It takes serialised IR and arrays."""
