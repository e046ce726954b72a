"""Make a script's libraries act as its job asks. Unlike the hook, this changes what they do."""
