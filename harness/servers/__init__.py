"""What is known of other inference servers: one TOML file each, with its metrics and the advice for its findings.

To add a server, add its file here. No code needs to change.
"""
