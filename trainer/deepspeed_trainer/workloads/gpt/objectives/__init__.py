"""What a language model is trained to do, with one module for each objective."""
