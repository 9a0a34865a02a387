"""What a run tells people: progress, summaries and the event log. Internal."""
