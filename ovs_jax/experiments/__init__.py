"""The experiments. A file in `configs/` describes each run, which writes to a workdir."""
