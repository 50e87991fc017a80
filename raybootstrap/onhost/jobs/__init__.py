"""What is stored of jobs: their folders, records and logs."""
