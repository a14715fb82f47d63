"""The work behind each subcommand of `tallywood.cli`."""
