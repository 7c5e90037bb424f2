"""What is known of other inference servers: one TOML file each, with its metrics and its advice."""
