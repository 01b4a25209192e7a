"""The ``fedflower`` command, one file for each subcommand."""
