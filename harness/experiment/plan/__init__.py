"""From what the user asked for to a plan: settings, rates, windows and rules. Sends nothing."""
