"""Planning a job, locking its folder, and starting its processes."""
