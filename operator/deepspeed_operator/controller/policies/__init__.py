"""What the operator decides, one file a concern. Each is a pure function of what it is given."""
