"""The `dasktree` command-line interface. `commands` declares the subcommands and their options."""

from dasktree.cli.commands import command_group, main

__all__ = ["command_group", "main"]
