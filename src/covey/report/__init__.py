"""What people read: progress, results and who learns what."""
