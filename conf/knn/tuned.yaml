# k, temperature and weight are chosen on validation data.
name: tuned
