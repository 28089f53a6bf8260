# k, temperature and weight are chosen on the novel validation examples.
name: tuned
