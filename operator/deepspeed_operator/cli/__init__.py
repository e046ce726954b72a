"""The `dsjob` command, with one file per subcommand."""
