"""What to run and where: planning a job, claiming its folder, and starting its processes."""
