"""Tables as people save them, the schema that sites agree, and partitions for experiments."""
