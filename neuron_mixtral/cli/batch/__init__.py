"""`generate --output`: a job that answers every line, and resumes where it was stopped."""
