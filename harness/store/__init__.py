"""The record types, and the versioned results folder that holds them."""
