# k, temperature and weight are chosen on the novel validation examples.
name: tuned
max_k: 1024
by_distance: true
