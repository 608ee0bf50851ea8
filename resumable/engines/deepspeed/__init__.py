"""The DeepSpeed engine: `engine` is the engine, `config` reads ds_config.json, and `internals` calls DeepSpeed."""
