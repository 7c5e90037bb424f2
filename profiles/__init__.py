"""The built-in traffic profiles, as TOML files."""
