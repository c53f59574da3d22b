"""What this machine is and has. Looking at it changes nothing."""
