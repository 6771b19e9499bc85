"""Members: whatever predicts and can be compared, combined, saved and submitted."""
