"""Modes under other systems. Each module adds a hook to `stack.BLOCK_HOOKS`."""
