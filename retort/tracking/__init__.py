"""Where figures go while a run lasts."""
