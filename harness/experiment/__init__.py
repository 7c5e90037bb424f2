"""Starting and stopping targets; probes, trials and rounds."""
