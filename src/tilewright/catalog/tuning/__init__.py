"""Times a call's best kernels, and keeps the winners. `docs/tuning.md` gives the rules and the file's format."""
