"""chunkstore measured beside its peers. `tools/bench --help` lists the commands."""
