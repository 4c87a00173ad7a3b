"""One Hydra job: from its configuration to a finished run directory."""
