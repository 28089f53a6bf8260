"""Human evaluation: blind sheets out, means and agreement in."""
