"""From texts and conversations to tokens, for any workload."""
