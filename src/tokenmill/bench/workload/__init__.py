"""What is sent: lengths, synthetic prompts and the user's own. Internal."""
