"""The `dsjob` command, one file a verb."""
