"""The syntax of each supported SQL engine. `registry.create_dialect` selects one by name."""
