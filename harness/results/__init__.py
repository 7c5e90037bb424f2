"""What is recorded, and the versioned folder that holds it."""
