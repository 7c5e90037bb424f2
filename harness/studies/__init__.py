"""What each command asks. A study chooses the next trials and judges them, with no clock, socket or process."""
