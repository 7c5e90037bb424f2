"""From the settings of a command to its workloads, its rules and its design."""
