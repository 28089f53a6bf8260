"""Human evaluation: writing blind rating sheets, and computing means and agreement from the ratings."""
