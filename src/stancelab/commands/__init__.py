"""The subcommands. Each module defines `add_parser` and `run_command`."""
