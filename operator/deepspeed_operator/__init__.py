"""The DeepSpeedJob resource, its operator, and the `dsjob` command."""
