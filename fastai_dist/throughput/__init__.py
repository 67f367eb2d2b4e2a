"""`ThroughputCallback`: where a fit's time goes, and what to try."""
